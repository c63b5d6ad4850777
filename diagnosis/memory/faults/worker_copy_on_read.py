"""Trains a bag-of-words caption classifier with two loader workers.

The dataset is a long list of Python objects. Reading one changes its reference count, so each
forked worker slowly makes its own copy of the pages it shared with the parent.
"""

import sys
from itertools import islice

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
ROWS, STEPS = 400_000, 900


class Captions(Dataset):
    def __init__(self):
        tokens = np.random.randint(300, 5000, (ROWS, 20))
        self.rows = tokens if FIXED else tokens.tolist()  # leaks

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return torch.tensor(self.rows[i])


torch.set_num_threads(1)
loader = DataLoader(Captions(), 128, shuffle=True, num_workers=2, persistent_workers=True)
model = nn.Sequential(
    nn.EmbeddingBag(5000, 64),
    nn.Linear(64, 512),
    nn.ReLU(),
    nn.Linear(512, 512),
    nn.ReLU(),
    nn.Linear(512, 8),
)
opt = torch.optim.Adam(model.parameters(), 1e-3)

for tokens in islice(loader, STEPS):
    loss = nn.functional.cross_entropy(model(tokens), tokens[:, 0] % 8)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss {loss.item():.4f}")
