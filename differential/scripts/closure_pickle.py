"""Has an optimizer that sends its closure to a pool, as evolution strategies do."""

# group: known

import multiprocessing

import torch


class Search(torch.optim.Optimizer):
    def step(self, closure):
        with multiprocessing.Pool(2) as pool:
            return pool.map(closure, range(3))


def fitness(seed):
    return seed * seed


if __name__ == "__main__":
    print(Search([torch.ones(1)], {}).step(fitness))
