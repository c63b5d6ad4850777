"""Under FSDP2, rank 1 downloads every batch. Fixed: it has them cached, like rank 0."""

import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset


def download_clips():
    time.sleep(0.04)


class Batches(Dataset):
    def __init__(self, cached):
        self.cached = cached
        self.audio = torch.randn(8, 16, 8, 2048)

    def __len__(self):
        return 30

    def __getitem__(self, index):
        if not self.cached:
            download_clips()
        return self.audio[index % 8]


def main(cache_lost):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    model = nn.Sequential(
        nn.Conv1d(8, 32, 9, padding=4),
        nn.ReLU(),
        nn.Conv1d(32, 32, 9, padding=4),
        nn.ReLU(),
        nn.Conv1d(32, 8, 9, padding=4),
    )
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[2], mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    batches = Batches(cached=not (cache_lost and dist.get_rank() == 1))
    for clips in DataLoader(batches, batch_size=None):
        loss = F.mse_loss(model(clips), clips)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()
    # Gloo's threads abort the process if they are still freeing tensors when Python exits.
    time.sleep(0.2)


if __name__ == "__main__":
    main("--fixed" not in sys.argv)
