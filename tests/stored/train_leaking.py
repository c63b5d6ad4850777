"""The script that the run which dies of a leak was recorded from."""

import resource
import time

import psutil
import torch
from torch.utils.data import DataLoader, Dataset


class Captions(Dataset):
    def __init__(self):
        self.rows = [f"{number:0200}" for number in range(400_000)]

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return torch.full((4,), sum(map(len, self.rows[index % 10 :: 10])) / 1e7)


torch.set_num_threads(1)
model, outputs = torch.nn.Linear(4, 1), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, x in enumerate(DataLoader(Captions(), num_workers=1)):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
    if step == 5:
        size = psutil.Process().memory_info().vms + 400_000_000
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
    outputs.append(torch.ones(1_000_000))
    time.sleep(0.03)
