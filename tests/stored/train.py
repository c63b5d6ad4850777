"""The script that the runs beside it were recorded from."""

import os
import time

import torch
from torch.utils.data import DataLoader, Dataset

import stepwatch


def decode():
    time.sleep(0.015 * (os.environ.get("RANK", "1") == "1"))


class Items(Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        with stepwatch.span("decode"):
            decode()
        return torch.ones(2, 4)


model = net = torch.nn.Linear(4, 1)
if has_ranks := "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in DataLoader(Items(), batch_size=None, num_workers=int(not has_ranks)):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
with torch.no_grad():
    for x in DataLoader(torch.ones(6, 4), batch_size=2):
        net(x)
torch.save(net.state_dict(), os.devnull)
