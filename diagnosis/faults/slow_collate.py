"""The collate function pads token by token. Fixed: it pads whole lists."""

import random
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.set_num_threads(1)
random.seed(0)
LENGTH = 32
sentences = [random.choices(range(1, 500), k=random.randint(20, LENGTH)) for _ in range(32 * 280)]


def pad_batch(rows):
    padded = torch.zeros(len(rows), LENGTH, dtype=torch.long)
    for i, row in enumerate(rows):
        for j, token in enumerate(row):
            padded[i, j] = token
    return padded


def pad_lists(rows):
    return torch.tensor([row + [0] * (LENGTH - len(row)) for row in rows])


loader = DataLoader(
    sentences, batch_size=32, collate_fn=pad_lists if "--fixed" in sys.argv else pad_batch
)
tagger = nn.Sequential(
    nn.Embedding(500, 64),
    nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True),
    nn.Linear(64, 7),
)
optim = torch.optim.AdamW(tagger.parameters())
for tokens in loader:
    loss = F.cross_entropy(tagger(tokens).flatten(0, 1), tokens.flatten() % 7)
    loss.backward()
    optim.step()
    optim.zero_grad()
