"""Rank 0 takes quantiles of its activations in every forward pass. Fixed: it does not."""

import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def activation_range(features):
    return torch.quantile(features.detach(), torch.tensor([0.01, 0.99])).tolist()


def block(inputs, outputs, batch_norm):
    norm = nn.BatchNorm2d(outputs) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), norm, nn.ReLU())


class Classifier(nn.Module):
    def __init__(self, observing, batch_norm):
        super().__init__()
        self.observing = observing
        self.ranges = []
        self.body = nn.Sequential(
            block(3, 24, batch_norm), block(24, 24, batch_norm), block(24, 24, batch_norm)
        )
        self.head = nn.Linear(24, 10)

    def forward(self, pictures):
        features = self.body(pictures)
        if self.observing:
            self.ranges.append(activation_range(features))
        return self.head(features.mean((2, 3)))


def main(observing, batch_norm):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    net = Classifier(observing and dist.get_rank() == 0, batch_norm)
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
