"""Four workers are forked anew for each short epoch. Fixed: persistent workers."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main():
    torch.set_num_threads(1)
    data = TensorDataset(torch.randn(16 * 5, 16, 256), torch.randn(16 * 5, 16, 1))
    loader = DataLoader(
        data,
        batch_size=16,
        shuffle=True,
        num_workers=4,
        multiprocessing_context="fork",
        persistent_workers="--fixed" in sys.argv,
    )
    model = nn.Sequential(
        nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _epoch in range(28):
        for inputs, targets in loader:
            optimizer.zero_grad()
            F.mse_loss(model(inputs), targets).backward()
            optimizer.step()


if __name__ == "__main__":
    main()
