"""get_batch() converts the whole corpus to take a few windows. Fixed: converted once."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
block_size, batch_size, vocab = 32, 32, 96
corpus = np.random.randint(0, vocab, 5_000_000).astype(np.uint16)
if "--fixed" in sys.argv:
    corpus = corpus.astype(np.int64)


def get_batch():
    data = torch.from_numpy(corpus.astype(np.int64, copy=False))
    starts = torch.randint(len(data) - block_size - 1, (batch_size, 1))
    positions = starts + torch.arange(block_size)
    return data[positions], data[positions + 1]


model = nn.Sequential(
    nn.Embedding(vocab, 64),
    nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True),
    nn.Linear(64, vocab),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
for _ in range(180):
    xb, yb = get_batch()
    loss = F.cross_entropy(model(xb).view(-1, vocab), yb.view(-1))
    optimizer.zero_grad(set_to_none=True)
    loss.backward()
    optimizer.step()
