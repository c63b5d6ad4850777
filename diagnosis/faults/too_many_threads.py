"""torch is given four threads for each core. Fixed: one thread."""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1 if "--fixed" in sys.argv else 4 * os.cpu_count())

images, labels = torch.randn(16 * 120, 3, 32, 32), torch.randint(10, (16 * 120,))
net = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, 2),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(32 * 225, 10),
)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

for x, y in DataLoader(TensorDataset(images, labels), batch_size=16):
    optimizer.zero_grad()
    F.cross_entropy(net(x), y).backward()
    optimizer.step()
