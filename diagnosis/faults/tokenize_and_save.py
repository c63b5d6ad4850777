"""Slow tokenising, and a lesser cost of frequent checkpoints. Fixed: tokenised once."""

import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

WORD = re.compile(r"\w+|[^\w\s]")


def tokenize(text):
    return torch.tensor(list(map(len, WORD.findall(text)))[:32])


class Articles(Dataset):
    def __init__(self, cached):
        self.text = "The loop waits, and waits; nobody knows why. " * 200
        self.tokens = tokenize(self.text) if cached else None

    def __len__(self):
        return 32 * 120

    def __getitem__(self, index):
        return tokenize(self.text) if self.tokens is None else self.tokens


def store(model, folder):
    torch.save(model.state_dict(), Path(folder) / "weights.pt")


torch.set_num_threads(1)
model = nn.Sequential(
    nn.Embedding(100_000, 64).requires_grad_(False),
    nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True),
)
optimizer = torch.optim.Adam(model[1].parameters())
with tempfile.TemporaryDirectory() as folder:
    for step, tokens in enumerate(DataLoader(Articles("--fixed" in sys.argv), batch_size=32)):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        if step % 4 == 3:
            store(model, folder)
