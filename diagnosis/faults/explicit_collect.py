"""A clean-up helper runs a full garbage collection every few steps. Fixed: it does not."""

import gc
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def free_memory():
    gc.collect()


def main(collecting):
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Linear(256, 512), nn.SiLU(), nn.Linear(512, 512), nn.SiLU(), nn.Linear(512, 256)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, patches in enumerate(DataLoader(torch.randn(16 * 150, 16, 256), batch_size=16)):
        loss = F.mse_loss(model(patches), patches)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if collecting and step % 5 == 4:
            free_memory()


if __name__ == "__main__":
    main("--fixed" not in sys.argv)
