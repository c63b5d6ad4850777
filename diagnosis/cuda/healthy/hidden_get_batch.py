"""As in nanoGPT: accumulation, and a `get_batch` that runs while the GPU has a backlog."""

import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import MaskedLanguageModel

corpus = np.random.default_rng(0).integers(1000, size=1_000_000, dtype=np.uint16)


def get_batch():
    time.sleep(0.008)  # the corpus is on a network drive
    starts = torch.randint(len(corpus) - 257, (8,))
    rows = torch.stack([torch.from_numpy(corpus[x : x + 257].astype(np.int64)) for x in starts])
    rows = rows.pin_memory().to("cuda", non_blocking=True)
    return rows[:, :-1], rows[:, 1:]


model = MaskedLanguageModel(1000, width=1536, depth=2)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

tokens, targets = get_batch()
for _ in range(20):
    for _ in range(4):
        loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten()) / 4
        tokens, targets = get_batch()
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"final loss {loss.item():.3f}")
