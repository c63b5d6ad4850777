"""Trains a classifier on random windows of long recordings, with two loader workers.

The dataset caches decoded windows by recording and random offset. Keys hardly ever repeat, so the
cache in each worker grows without bound.
"""

import random
import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
WINDOW = 16_384


class Recordings(Dataset):
    def __init__(self, count):
        self.pitches = np.random.default_rng(0).uniform(0.01, 0.2, count).astype(np.float32)
        self.cache = {}  # leaks

    def __len__(self):
        return len(self.pitches)

    def decode(self, index, offset):
        return np.sin(self.pitches[index] * np.arange(offset, offset + WINDOW, dtype=np.float32))

    def window(self, index, offset):
        if FIXED:
            return self.decode(index, offset)
        if (index, offset) not in self.cache:
            self.cache[index, offset] = self.decode(index, offset)  # leaks
        return self.cache[index, offset]

    def __getitem__(self, index):
        wave = self.window(index, random.randrange(100_000))
        return torch.from_numpy(wave).view(-1, 256), int(self.pitches[index] * 40)


def main():
    torch.set_num_threads(1)
    loader = DataLoader(Recordings(2000), 20, shuffle=True, num_workers=2, persistent_workers=True)
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 9))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(5):
        for frames, labels in loader:
            loss = nn.functional.cross_entropy(model(frames).mean(1), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
