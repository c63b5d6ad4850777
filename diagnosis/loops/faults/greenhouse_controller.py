"""The heat model solves the same linear system every hour; --fixed inverts its matrix once."""

import sys
from itertools import islice

import numpy as np
import torch as th
from threadpoolctl import threadpool_limits

CELLS = 420
STENCIL = 3.1 * np.eye(CELLS) - np.eye(CELLS, k=1) - np.eye(CELLS, k=-1)
INVERSE = np.linalg.inv(STENCIL) if "--fixed" in sys.argv else None


def next_hour(temps: np.ndarray, heating: float) -> tuple[np.ndarray, float]:
    load = temps + 0.1 * heating
    temps = np.linalg.solve(STENCIL, load) if INVERSE is None else INVERSE @ load
    return temps, -float(np.mean((temps - 0.5) ** 2))


def days(controller: th.nn.Module, rng: np.random.Generator):
    while True:
        temps, log = rng.random(CELLS), []
        for _ in range(12):
            probes = th.tensor(temps[::30], dtype=th.float32)
            with th.no_grad():
                heating = controller(probes).item() + rng.normal(0, 0.3)
            temps, comfort = next_hour(temps, heating)
            log.append((probes, heating, comfort))
        yield log


def train() -> None:
    controller = th.nn.Sequential(th.nn.Linear(14, 96), th.nn.Tanh(), th.nn.Linear(96, 1))
    adam = th.optim.Adam(controller.parameters(), lr=1e-3)
    for log in islice(days(controller, np.random.default_rng(20)), 110):
        probes, heating, comfort = zip(*log, strict=True)
        weights = (th.tensor(comfort).flip(0).cumsum(0).flip(0) * 2).softmax(0)
        for _ in range(6):
            error = controller(th.stack(probes))[:, 0] - th.tensor(heating)
            (weights * error**2).sum().backward()
            adam.step()
            adam.zero_grad()
    print("comfort on the last day:", sum(comfort))


if __name__ == "__main__":
    th.set_num_threads(1)
    threadpool_limits(1)
    th.manual_seed(20)
    train()
