"""Weights are hashed every step, and samples wait a little. Fixed: no hashing."""

import hashlib
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class NetworkDrive(Dataset):
    files = torch.randn(64, 64, 256)

    def __len__(self):
        return 4 * 170

    def read_file(self, index):
        time.sleep(0.001)
        return self.files[index % 64]

    def __getitem__(self, index):
        return self.read_file(index)


def fingerprint(model):
    digest = hashlib.sha3_512()
    for parameter in model.parameters():
        digest.update(parameter.detach().numpy())
    return digest.hexdigest()


if __name__ == "__main__":
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 256)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(NetworkDrive(), batch_size=4):
        optimizer.zero_grad()
        F.mse_loss(model(batch), batch).backward()
        optimizer.step()
        if "--fixed" not in sys.argv:
            print(fingerprint(model)[:12])
