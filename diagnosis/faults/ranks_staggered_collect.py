"""The ranks run full garbage collections, each at different steps. Fixed: they run none."""

import gc
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def free_memory():
    gc.collect()


def main(collecting):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    net = nn.Sequential(
        nn.Conv2d(3, 24, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(24, 24, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(24, 24, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(24, 10),
    )
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    dataset = TensorDataset(torch.randn(32 * 52, 3, 32, 32), torch.randint(10, (32 * 52,)))
    for step, (pictures, labels) in enumerate(
        DataLoader(dataset, batch_size=16, sampler=DistributedSampler(dataset))
    ):
        loss = F.cross_entropy(model(pictures), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if collecting and step % 8 == 1 + 4 * dist.get_rank():
            free_memory()
    dist.destroy_process_group()
    # Gloo's threads abort the process if they are still freeing tensors when Python exits.
    time.sleep(0.2)


if __name__ == "__main__":
    main("--fixed" not in sys.argv)
