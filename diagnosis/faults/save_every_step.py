"""A model with a large frozen table is saved after every step. Fixed: not saved."""

import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def save_checkpoint(model, optimizer, path):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


def train(folder, saving):
    table = nn.Embedding(16_000, 256).requires_grad_(False)
    model = nn.Sequential(
        table, nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    )
    optimizer = torch.optim.SGD(model[1:].parameters(), lr=0.01, momentum=0.9)
    words = torch.randint(16_000, (120, 16, 16))
    for batch in DataLoader(words.flatten(0, 1), batch_size=16):
        optimizer.zero_grad()
        F.cross_entropy(model(batch.flatten()), batch.flatten() % 10).backward()
        optimizer.step()
        if saving:
            save_checkpoint(model, optimizer, Path(folder) / "last.pt")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        train(folder, "--fixed" not in sys.argv)
