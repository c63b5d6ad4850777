"""A convolutional network with batch norm, whose time is in cuDNN's kernels."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


def stage(inputs, outputs, stride):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


with torch.device("cuda"):
    model = nn.Sequential(
        stage(3, 256, 1),
        stage(256, 256, 1),
        stage(256, 512, 2),
        stage(512, 512, 1),
        stage(512, 1024, 2),
        stage(1024, 1024, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(1024, 10),
    )
    images, labels = torch.randn(10, 96, 3, 64, 64), torch.randint(10, (10, 96))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

for epoch in range(12):
    for batch, targets in zip(images, labels, strict=True):
        loss = F.cross_entropy(model(batch), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
