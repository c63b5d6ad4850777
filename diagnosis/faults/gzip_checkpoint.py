"""Every 25th step writes the weights through gzip. Fixed: not written."""

import gzip
import os
import sys
import tempfile

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
SNAPSHOTS = "--fixed" not in sys.argv
net = nn.Sequential(
    nn.Linear(256, 768), nn.ReLU(), nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 10)
)
opt = torch.optim.SGD(net.parameters(), lr=0.01)
x, y = torch.randn(8, 256, 256), torch.randint(10, (8, 256))


def snapshot(path):
    with gzip.open(path, "wb") as file:
        torch.save(net.state_dict(), file)


with tempfile.TemporaryDirectory() as folder:
    for step in range(1, 226):
        opt.zero_grad()
        F.cross_entropy(net(x[step % 8]), y[step % 8]).backward()
        opt.step()
        if SNAPSHOTS and step % 25 == 0:
            snapshot(os.path.join(folder, f"step{step}.pt.gz"))
