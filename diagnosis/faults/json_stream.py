"""An IterableDataset parses a JSON line for every sample. Fixed: parsed once."""

import json
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


class EventStream(IterableDataset):
    def __init__(self, preparsed):
        self.lines = [json.dumps({"x": np.random.rand(512).tolist()}) for _ in range(64)]
        self.rows = [torch.tensor(json.loads(s)["x"]) for s in self.lines] if preparsed else None

    def __iter__(self):
        for i in range(64 * 150):
            if self.rows:
                yield self.rows[i % 64]
            else:
                yield torch.tensor(json.loads(self.lines[i % 64])["x"])


def fit(autoencoder, loader):
    optimizer = torch.optim.SGD(autoencoder.parameters(), lr=0.01)
    for events in loader:
        optimizer.zero_grad()
        F.mse_loss(autoencoder(events), events).backward()
        optimizer.step()


if __name__ == "__main__":
    torch.set_num_threads(1)
    network = nn.Sequential(
        nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 512)
    )
    fit(network, DataLoader(EventStream("--fixed" in sys.argv), batch_size=64))
