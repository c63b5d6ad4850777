"""A full garbage collection is forced after every episode; --fixed leaves it to Python."""

import gc
import sys
from typing import NamedTuple

import gymnasium
import torch


class Attempt(NamedTuple):
    height: float
    seen: torch.Tensor
    chosen: torch.Tensor


def attempt(arm: gymnasium.Env, net: torch.nn.Module) -> Attempt:
    joints, _ = arm.reset()
    seen, chosen, height = [], [], -1.0
    for _ in range(20):
        seen.append(torch.from_numpy(joints))
        with torch.no_grad():
            chosen.append(int(net(seen[-1]).softmax(0).multinomial(1)))
        joints, _, solved, _, _ = arm.step(chosen[-1])
        height = max(height, -float(joints[0]))
        if solved:
            break
    return Attempt(height, torch.stack(seen), torch.tensor(chosen))


def cross_entropy_method(tidy: bool) -> None:
    arm = gymnasium.make("Acrobot-v1")
    arm.reset(seed=25)
    net = torch.nn.Sequential(
        torch.nn.Linear(6, 384),
        torch.nn.ReLU(),
        torch.nn.Linear(384, 384),
        torch.nn.ReLU(),
        torch.nn.Linear(384, 3),
    )
    trainer = torch.optim.Adam(net.parameters(), lr=1e-3)
    for _ in range(6):
        population = []
        for _ in range(4):
            population.append(attempt(arm, net))
            if tidy:
                gc.collect()
        elite = sorted(population, key=lambda a: a.height)[-2:]
        seen, chosen = torch.cat([a.seen for a in elite]), torch.cat([a.chosen for a in elite])
        for _ in range(70):
            trainer.zero_grad()
            torch.nn.functional.cross_entropy(net(seen), chosen).backward()
            trainer.step()
    print("best height", elite[-1].height)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(25)
    cross_entropy_method(tidy="--fixed" not in sys.argv)
