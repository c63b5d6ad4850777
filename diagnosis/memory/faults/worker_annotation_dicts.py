"""Trains a box regressor from COCO-style annotations, with three forked loader workers.

The annotations are a list of dicts of Python objects. Reading them writes their reference counts,
so each worker gradually copies the pages it shared with the parent.
"""

import pickle
import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv


def read_annotations(count):
    rng = np.random.default_rng(0)
    for index in range(count):
        yield {"file_name": f"train/{index:012d}.jpg", "polygon": rng.random(64).tolist()}


class PackedList:
    """Pickled records in one buffer, which reading does not write to."""

    def __init__(self, records):
        blobs = [pickle.dumps(record) for record in records]
        self.offsets = np.cumsum([0, *map(len, blobs)])
        self.buffer = b"".join(blobs)

    def __len__(self):
        return len(self.offsets) - 1

    def __getitem__(self, index):
        return pickle.loads(self.buffer[self.offsets[index] : self.offsets[index + 1]])


class Polygons(Dataset):
    def __init__(self, count):
        records = read_annotations(count)
        self.annotations = PackedList(records) if FIXED else list(records)  # leaks

    def __len__(self):
        return len(self.annotations)

    def __getitem__(self, index):
        return torch.tensor(self.annotations[index]["polygon"])


def main():
    torch.set_num_threads(1)
    loader = DataLoader(
        Polygons(128_000), 256, shuffle=True, num_workers=3, multiprocessing_context="fork"
    )
    model = nn.Sequential(
        nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 4)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for polygons in loader:
        boxes = torch.cat(polygons.view(-1, 32, 2).aminmax(dim=1), dim=1)
        loss = nn.functional.smooth_l1_loss(model(polygons), boxes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
