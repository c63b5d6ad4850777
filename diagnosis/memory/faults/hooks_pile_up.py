"""Trains a small CNN with a penalty on the activations of its first block.

Each step registers a new forward hook and never removes it. Every hook keeps the activation it
captured.
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


class FeatureTap:
    """Captures a layer's next output."""

    def __init__(self, layer):
        self.features = None
        self.handle = layer.register_forward_hook(self.capture)  # leaks

    def capture(self, module, inputs, output):
        if self.features is None:
            self.features = output  # leaks


def train_step(model, optimizer, images, labels):
    tap = FeatureTap(model[1])  # leaks
    loss = nn.functional.cross_entropy(model(images), labels) + 0.01 * tap.features.mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if FIXED:
        tap.handle.remove()
    return loss.item()


if __name__ == "__main__":
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Conv2d(3, 24, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(24, 64, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    images, labels = torch.randn(1024, 3, 32, 32), torch.randint(10, (1024,))
    for epoch in range(6):
        for batch in zip(images.split(16), labels.split(16), strict=True):
            loss = train_step(model, optimizer, *batch)
        print(f"epoch {epoch}: loss {loss:.3f}")
