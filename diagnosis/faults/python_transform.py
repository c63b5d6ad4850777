"""A transform adds noise one value at a time in Python. Fixed: no transform."""

import random
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Jitter:
    def __call__(self, signal):
        values = signal.tolist()
        for i in range(len(values)):
            values[i] += random.gauss(0, 0.1)
        return torch.tensor(values)


class Signals(Dataset):
    def __init__(self, transform):
        self.signals = torch.randn(512, 1024)
        self.transform = transform

    def __len__(self):
        return 16 * 160

    def __getitem__(self, index):
        signal = self.signals[index % 512]
        if self.transform:
            signal = self.transform(signal)
        return signal[None], index % 4


def main():
    torch.set_num_threads(1)
    data = Signals(None if "--fixed" in sys.argv else Jitter())
    model = nn.Sequential(
        nn.Conv1d(1, 32, 9),
        nn.ReLU(),
        nn.Conv1d(32, 32, 9, 2),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(32, 4),
    )
    opt = torch.optim.Adam(model.parameters())
    for signals, labels in DataLoader(data, batch_size=16):
        loss = F.cross_entropy(model(signals), labels)
        opt.zero_grad()
        loss.backward()
        opt.step()


if __name__ == "__main__":
    main()
