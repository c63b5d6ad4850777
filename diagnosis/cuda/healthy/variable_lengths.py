"""A transformer's steps vary fourfold with the length of their batch. The GPU is always busy."""

import random
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import MaskedLanguageModel

VOCABULARY = 4096

random.seed(0)
model = MaskedLanguageModel(VOCABULARY, width=2048, depth=2)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
buckets = [torch.randint(VOCABULARY, (6, random.randrange(96, 385, 32))) for _ in range(55)]

for tokens in DataLoader(buckets, batch_size=None):
    tokens = tokens.cuda()
    masked = tokens.masked_fill(torch.rand(tokens.shape, device="cuda") < 0.15, 0)
    loss = F.cross_entropy(model(masked).flatten(0, 1), tokens.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
