"""Rank 1 reads its samples from a network mount. Fixed: it has a local copy, like rank 0."""

import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Pictures(Dataset):
    def __init__(self, remote):
        self.remote = remote
        self.pixels = torch.randn(512, 3, 32, 32)

    def __len__(self):
        return 32 * 52

    def read_record(self, index):
        if self.remote:
            time.sleep(0.0013)
        return self.pixels[index % 512]

    def __getitem__(self, index):
        return self.read_record(index), index % 10


def block(inputs, outputs, batch_norm):
    norm = nn.BatchNorm2d(outputs) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), norm, nn.ReLU())


def main(copy_missing, batch_norm):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    net = nn.Sequential(
        block(3, 24, batch_norm),
        block(24, 24, batch_norm),
        block(24, 24, batch_norm),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(24, 10),
    )
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    dataset = Pictures(remote=copy_missing and dist.get_rank() == 1)
    for pictures, labels in DataLoader(dataset, batch_size=16, sampler=DistributedSampler(dataset)):
        loss = F.cross_entropy(model(pictures), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()
    # Gloo's threads abort the process if they are still freeing tensors when Python exits.
    time.sleep(0.2)


if __name__ == "__main__":
    main("--fixed" not in sys.argv, "--batch-norm" in sys.argv)
