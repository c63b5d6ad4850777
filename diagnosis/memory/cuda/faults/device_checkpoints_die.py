"""Trains a wide MLP on the GPU, and keeps checkpoints in memory to roll back to.

Every 60 steps a copy of the weights and optimizer state joins a dict on the device, and none is
dropped. On a 6 GB card the run ends out of memory.
"""

import copy
import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


class Rollback:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer
        self.checkpoints = {}

    def save(self, step):
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        if FIXED:
            self.checkpoints.clear()
        self.checkpoints[step] = copy.deepcopy(state)  # leaks

    def restore(self):
        state = self.checkpoints[max(self.checkpoints)]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def main():
    torch.set_num_threads(1)
    layers = [layer for _ in range(3) for layer in (nn.Linear(2048, 2048), nn.SiLU())]
    model = nn.Sequential(*layers, nn.Linear(2048, 16)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    rollback = Rollback(model, optimizer)
    for step in range(2800):
        features = torch.randn(512, 2048, device="cuda")
        loss = nn.functional.mse_loss(model(features), features[:, :16])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 60 == 0:
            if loss.item() > 1e3 and rollback.checkpoints:
                rollback.restore()
            else:
                rollback.save(step)
    print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
