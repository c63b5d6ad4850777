"""A gradient hook on rank 1 waits for a debugging server. Fixed: the hook is not added."""

import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def trace_gradient(gradient):
    norm = gradient.norm().item()
    time.sleep(0.022)
    if norm > 1e4:
        print("gradient norm", norm)


def block(inputs, outputs, batch_norm):
    norm = nn.BatchNorm2d(outputs) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), norm, nn.ReLU())


def main(tracing, batch_norm):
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
    if tracing and dist.get_rank() == 1:
        net[-1].weight.register_hook(trace_gradient)
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    dataset = TensorDataset(torch.randn(32 * 52, 3, 32, 32), torch.randint(10, (32 * 52,)))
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
