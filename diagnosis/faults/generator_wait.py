"""A plain generator, with no DataLoader, waits for each shard. Fixed: no wait."""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
LATENCY_S = 0 if "--fixed" in sys.argv else 0.003
features, targets = torch.randn(8, 512, 256), torch.randn(8, 512, 1)


def download_shard(number):
    if LATENCY_S:
        time.sleep(LATENCY_S)
    return features[number % 8], targets[number % 8]


def batches(count):
    for number in range(count):
        yield download_shard(number)


regressor = nn.Sequential(
    nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1)
)
sgd = torch.optim.SGD(regressor.parameters(), lr=0.01)
for x, y in batches(230):
    sgd.zero_grad()
    F.mse_loss(regressor(x), y).backward()
    sgd.step()
