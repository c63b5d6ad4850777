"""Held-out loss is estimated over many tensor slices, with no loader. Fixed: not estimated."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
eval_iters = 0 if "--fixed" in sys.argv else 45
train_ids, held_out = torch.randint(80, (2, 64, 32, 33))
lm = nn.Sequential(
    nn.Embedding(80, 64),
    nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True),
    nn.Linear(64, 80),
)
adamw = torch.optim.AdamW(lm.parameters())


def estimate_loss():
    lm.eval()
    total = 0.0
    with torch.inference_mode():
        for ids in held_out[:eval_iters]:
            total += F.cross_entropy(lm(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).item()
    lm.train()
    return total / eval_iters


for it in range(320):
    if eval_iters and it % 40 == 20:
        print(it, estimate_loss())
    ids = train_ids[it % 64]
    F.cross_entropy(lm(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
    adamw.step()
    adamw.zero_grad()
