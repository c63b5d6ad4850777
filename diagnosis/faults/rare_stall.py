"""A few irregular steps wait to renew a lease. Fixed: they do not."""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
EXPIRIES = set() if "--fixed" in sys.argv else {37, 101, 128, 219}


def renew_lease():
    time.sleep(0.5)


features = torch.randn(10, 256, 256)
classes = torch.randint(10, (10, 256))
mlp = nn.Sequential(
    nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
)
sgd = torch.optim.SGD(mlp.parameters(), lr=0.01, momentum=0.9)

for i in range(250):
    sgd.zero_grad()
    F.cross_entropy(mlp(features[i % 10]), classes[i % 10]).backward()
    sgd.step()
    if i in EXPIRIES:
        renew_lease()
