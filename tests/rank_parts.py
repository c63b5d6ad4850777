"""Scripts for real gloo ranks on loopback."""

import socket
import sys

from harness import AFTER_IMPORTS, BEFORE_IMPORTS

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
TORCHRUN = ("--", sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1")

RANK = f"""{BEFORE_IMPORTS}
import contextlib, os, signal, sys, time, torch, torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed import all_reduce
from torch.nn.parallel import DistributedDataParallel as DDP; {AFTER_IMPORTS}
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
def train(model, steps, at=lambda place, step: None):
    class Batches(torch.utils.data.Dataset):
        def __len__(self):
            return steps
        def __getitem__(self, step):
            at("data", step)
            return torch.randn(4, 4) + rank
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, x in enumerate(torch.utils.data.DataLoader(Batches(), batch_size=None)):
        loss = model(x).square().mean()
        loss.register_hook(lambda _: at("backward", step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        at("between", step)
"""
# gloo's threads sometimes abort a process that is shutting down, with or without stepwatch.
LEAVE = "dist.barrier()\ndist.destroy_process_group()\nos._exit(0)"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(ranks=2, *options):
    return (*TORCHRUN, "--master-port", free_port(), "--nproc-per-node", str(ranks), *options)


def kinds(report):
    return [(each.kind, each.rank) for each in report.findings]
