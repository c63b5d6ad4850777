"""Each step takes the median of every loss so far. Fixed: of the last batch only."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader


class LossMeter:
    def __init__(self, windowed):
        self.windowed = windowed
        self.values = []

    def add(self, losses):
        if self.windowed:
            self.values.clear()
        self.values.extend(losses)

    def median(self):
        return sorted(self.values)[len(self.values) // 2]


def main():
    torch.set_num_threads(1)
    meter = LossMeter("--fixed" in sys.argv)
    model = nn.Sequential(
        nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 64)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for rows in DataLoader(torch.randn(8 * 220, 64, 64), batch_size=8):
        losses = (model(rows) - rows).square().mean(2).flatten()
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        meter.add(losses.tolist())
        print(f"median loss {meter.median():.4f}")


if __name__ == "__main__":
    main()
