"""Frequent validation, and a lesser cost of full collections. Fixed: no validation."""

import gc
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.set_num_threads(1)
net = nn.Sequential(
    nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 256)
)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
training = DataLoader(torch.randn(8 * 15, 32, 256), batch_size=8)
held_out = DataLoader(torch.randn(8 * 70, 32, 256), batch_size=8)


def test_error():
    net.eval()
    error = 0.0
    with torch.no_grad():
        for x in held_out:
            error += F.mse_loss(net(x), x).item()
    net.train()
    return error / len(held_out)


def tidy_up():
    gc.collect()


for epoch in range(10):
    for x in training:
        optimizer.zero_grad()
        F.mse_loss(net(x), x).backward()
        optimizer.step()
    if "--fixed" not in sys.argv:
        print(epoch, test_error())
    tidy_up()
