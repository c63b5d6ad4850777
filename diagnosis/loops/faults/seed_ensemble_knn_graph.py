"""Each ensemble member rebuilds the same neighbour graph; --fixed hands one graph to them all."""

import sys

import numpy as np
import torch
from omegaconf import OmegaConf

CONFIG = OmegaConf.create({"seeds": [0, 1, 2, 3], "k": 8, "hidden": 96, "epochs": 70, "lr": 0.01})


def neighbour_graph(cells: np.ndarray, k: int) -> torch.Tensor:
    nearest = np.empty((len(cells), k), dtype=np.int64)
    for i, cell in enumerate(cells):
        nearest[i] = np.argsort(np.linalg.norm(cells - cell, axis=1))[:k]
    return torch.from_numpy(nearest)


class Experiment:
    def __init__(self, seed: int, cells: np.ndarray, graph: torch.Tensor | None) -> None:
        torch.manual_seed(seed)
        if graph is None:
            graph = neighbour_graph(cells, CONFIG.k)
        own = torch.from_numpy(cells).float()
        self.inputs = torch.cat([own, own[graph].mean(1)], dim=1)
        self.types = own[:, :5].argmax(1)
        self.net = torch.nn.Sequential(
            torch.nn.Linear(self.inputs.size(1), CONFIG.hidden),
            torch.nn.ELU(),
            torch.nn.Linear(CONFIG.hidden, 5),
        )

    def fit(self) -> float:
        solver = torch.optim.Adam(self.net.parameters(), lr=CONFIG.lr)
        for _ in range(CONFIG.epochs):
            solver.zero_grad()
            cost = torch.nn.functional.cross_entropy(self.net(self.inputs), self.types)
            cost.backward()
            solver.step()
        return cost.item()


def main() -> None:
    torch.set_num_threads(1)
    cells = np.random.default_rng(23).normal(size=(2200, 64))
    graph = neighbour_graph(cells, CONFIG.k) if "--fixed" in sys.argv else None
    for seed in CONFIG.seeds:
        print(f"seed {seed}: final training loss {Experiment(seed, cells, graph).fit():.4f}")


if __name__ == "__main__":
    main()
