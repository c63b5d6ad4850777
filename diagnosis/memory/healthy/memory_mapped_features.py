"""Trains a probe for one pass over a memory-mapped feature file. The pages it reads count as
resident, but they belong to the file and the system can drop them."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

ROWS, WIDTH, BATCH = 81_920, 1024, 128


def write_features(path):
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(ROWS // 1024):
            file.write(rng.random((1024, WIDTH), dtype=np.float32).tobytes())


def train(path):
    features = np.memmap(path, dtype=np.float32, mode="r", shape=(ROWS, WIDTH))
    model = nn.Sequential(nn.Linear(WIDTH, 512), nn.ReLU(), nn.Linear(512, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for start in range(0, ROWS, BATCH):
        batch = torch.from_numpy(np.array(features[start : start + BATCH]))
        loss = nn.functional.cross_entropy(model(batch), batch[:, :10].argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "features.bin"
        write_features(path)
        train(path)
