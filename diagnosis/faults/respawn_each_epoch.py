"""A worker is spawned anew, and imports torch, for each epoch. Fixed: a persistent worker."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def one_epoch(classifier, loader, optimizer):
    for images, labels in loader:
        loss = F.cross_entropy(classifier(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    torch.set_num_threads(1)
    digits = TensorDataset(torch.randn(32 * 30, 1, 28, 28), torch.randint(10, (32 * 30,)))
    loader = DataLoader(
        digits,
        batch_size=32,
        num_workers=1,
        multiprocessing_context="spawn",
        persistent_workers="--fixed" in sys.argv,
    )
    classifier = nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, 2),
        nn.Flatten(),
        nn.Linear(32 * 144, 10),
    )
    optimizer = torch.optim.Adam(classifier.parameters())
    for _epoch in range(4):
        one_epoch(classifier, loader, optimizer)
