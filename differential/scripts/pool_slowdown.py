"""Starts and terminates a pool in each step, whose tasks call torch.save."""

# group: known

import io
import multiprocessing

import torch


def task(number):
    torch.save(torch.ones(4), io.BytesIO())
    return number


if __name__ == "__main__":
    model, results = torch.nn.Linear(8, 1), []
    for batch in torch.utils.data.DataLoader(torch.ones(80, 8), batch_size=8):
        model(batch).sum().backward()
        with multiprocessing.get_context("fork").Pool(2) as pool:  # ends with terminate()
            results += pool.map(task, range(4))
    print("results", results)
