"""A wide model exchanges gradients on every accumulated batch. Fixed: no_sync until the last."""

import contextlib
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

ACCUMULATE = 8


def main(always_sync):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    net = nn.Sequential(
        nn.Linear(512, 1536), nn.ReLU(), nn.Linear(1536, 1536), nn.ReLU(), nn.Linear(1536, 512)
    )
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    dataset = torch.randn(256 * 64, 512)
    loader = DataLoader(dataset, batch_size=128, sampler=DistributedSampler(dataset))
    for step, rows in enumerate(loader, 1):
        updating = step % ACCUMULATE == 0
        with contextlib.nullcontext() if updating or always_sync else model.no_sync():
            loss = F.mse_loss(model(rows), rows) / ACCUMULATE
            loss.backward()
        if updating:
            optimizer.step()
            optimizer.zero_grad()
    dist.destroy_process_group()
    # Gloo's threads abort the process if they are still freeing tensors when Python exits.
    time.sleep(0.2)


if __name__ == "__main__":
    main("--fixed" not in sys.argv)
