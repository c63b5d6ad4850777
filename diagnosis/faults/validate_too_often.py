"""The whole validation set is run every five steps. Fixed: no validation."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    correct = 0
    for images, labels in loader:
        correct += (model(images).argmax(1) == labels).sum().item()
    model.train()
    return correct / len(loader.dataset)


def make_loader(batches):
    data = TensorDataset(torch.randn(32 * batches, 3, 24, 24), torch.randint(10, (32 * batches,)))
    return DataLoader(data, batch_size=32)


def main(validating):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, 2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 121, 10),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    train_loader, val_loader = make_loader(200), make_loader(30)
    for step, (images, labels) in enumerate(train_loader, 1):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if validating and step % 5 == 0:
            print(f"step {step}: accuracy {evaluate(model, val_loader):.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main("--fixed" not in sys.argv)
