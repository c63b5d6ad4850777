"""A small causal transformer with attention written out, fed by get_batch()."""

import math

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
WIDTH, CONTEXT, VOCAB = 96, 64, 128
text = torch.randint(VOCAB, (100_000,))
future = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).triu(1)


def get_batch():
    positions = torch.randint(len(text) - CONTEXT - 1, (16, 1)) + torch.arange(CONTEXT)
    return text[positions], text[positions + 1]


def attend(q, k, v):
    scores = (q @ k.transpose(1, 2) / math.sqrt(WIDTH)).masked_fill(future, -math.inf)
    return scores.softmax(-1) @ v


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 384), nn.GELU(), nn.Linear(384, WIDTH))

    def forward(self, x):
        x = x + attend(*self.qkv(self.norm(x)).chunk(3, -1))
        return x + self.mlp(self.norm(x))


gpt = nn.Sequential(nn.Embedding(VOCAB, WIDTH), Layer(), Layer(), nn.Linear(WIDTH, VOCAB))
optimizer = torch.optim.AdamW(gpt.parameters(), lr=3e-4)
for _ in range(160):
    x, y = get_batch()
    loss = F.cross_entropy(gpt(x).flatten(0, 1), y.flatten())
    optimizer.zero_grad(set_to_none=True)
    loss.backward()
    optimizer.step()
