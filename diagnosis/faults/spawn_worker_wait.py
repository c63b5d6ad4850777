"""A spawned, persistent worker waits on a database for each row. Fixed: no wait."""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


def query_row(key, delay_s):
    if delay_s:
        time.sleep(delay_s)
    return torch.full((16, 256), key / 1000)


class Table(Dataset):
    def __init__(self, delay_s):
        self.delay_s = delay_s

    def __len__(self):
        return 16 * 50

    def __getitem__(self, key):
        return query_row(key, self.delay_s)


if __name__ == "__main__":
    torch.set_num_threads(1)
    table = Table(0 if "--fixed" in sys.argv else 0.002)
    rows = DataLoader(
        table,
        batch_size=16,
        num_workers=1,
        multiprocessing_context="spawn",
        persistent_workers=True,
    )
    ranker = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))
    adam = torch.optim.Adam(ranker.parameters())
    for _epoch in range(3):
        for batch in rows:
            adam.zero_grad()
            F.smooth_l1_loss(ranker(batch), batch).backward()
            adam.step()
