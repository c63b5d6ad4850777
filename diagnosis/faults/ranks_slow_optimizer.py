"""The last rank's optimizer takes median gradients in pure Python. Fixed: it does not."""

import statistics
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def median_gradient(parameter):
    return statistics.median(map(abs, parameter.grad.flatten().tolist()))


class MonitoredSGD(torch.optim.Optimizer):
    def __init__(self, parameters, lr, monitoring):
        super().__init__(parameters, {"lr": lr})
        self.monitoring = monitoring

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if self.monitoring:
                    self.state[parameter]["median"] = median_gradient(parameter)
                parameter.add_(parameter.grad, alpha=-group["lr"])


def block(inputs, outputs, batch_norm):
    norm = nn.BatchNorm2d(outputs) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), norm, nn.ReLU())


def main(monitoring, batch_norm):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    net = nn.Sequential(
        block(3, 24, batch_norm),
        block(24, 24, batch_norm),
        block(24, 24, batch_norm),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(24, 5000),
    )
    model = DistributedDataParallel(net)
    last = dist.get_rank() == dist.get_world_size() - 1
    optimizer = MonitoredSGD(model.parameters(), 0.05, monitoring and last)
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
