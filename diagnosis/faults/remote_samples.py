"""Each sample waits for slow storage, with no workers. Fixed: no wait."""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Bucket(Dataset):
    def __init__(self, latency_s):
        self.latency_s = latency_s
        self.objects = torch.randn(8 * 130, 32, 256)

    def __len__(self):
        return len(self.objects)

    def __getitem__(self, key):
        if self.latency_s:
            time.sleep(self.latency_s)
        return self.objects[key]


def train(latency_s):
    model = nn.Sequential(nn.Linear(256, 384), nn.Tanh(), nn.Linear(384, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for clips in DataLoader(Bucket(latency_s), batch_size=8, shuffle=True):
        loss = F.mse_loss(model(clips), clips)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    torch.set_num_threads(1)
    train(0 if "--fixed" in sys.argv else 0.003)
