"""One forked worker cannot decompress records fast enough. Fixed: stored uncompressed."""

import sys
import zlib

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Archive(Dataset):
    def __init__(self, compressed):
        raw = np.random.randint(0, 16, 600_000, dtype=np.uint8).tobytes()
        self.compressed = compressed
        self.record = zlib.compress(raw) if compressed else raw

    def inflate(self):
        return zlib.decompress(self.record)

    def __len__(self):
        return 8 * 150

    def __getitem__(self, index):
        raw = self.inflate() if self.compressed else self.record
        return np.frombuffer(raw, np.uint8, 8192, index).astype(np.float32) / 16


def main():
    torch.set_num_threads(1)
    loader = DataLoader(
        Archive("--fixed" not in sys.argv),
        batch_size=8,
        num_workers=1,
        multiprocessing_context="fork",
    )
    model = nn.Sequential(
        nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 128)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for records in loader:
        frames = records.view(-1, 128)
        optimizer.zero_grad()
        F.mse_loss(model(frames), frames).backward()
        optimizer.step()


if __name__ == "__main__":
    main()
