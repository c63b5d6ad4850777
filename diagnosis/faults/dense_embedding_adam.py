"""Adam updates a whole embedding table for a few rows. Fixed: sparse gradients and SparseAdam."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
sparse = "--fixed" in sys.argv
items = nn.Embedding(40_000, 64, sparse=sparse)
scorer = nn.Sequential(
    nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1)
)
item_optimizer = (torch.optim.SparseAdam if sparse else torch.optim.Adam)(items.parameters())
scorer_optimizer = torch.optim.SGD(scorer.parameters(), lr=0.01)
clicks = TensorDataset(torch.randint(40_000, (16 * 170, 16)), torch.rand(16 * 170, 16, 1))

for ids, clicked in DataLoader(clicks, batch_size=16):
    loss = F.binary_cross_entropy_with_logits(scorer(items(ids)), clicked)
    item_optimizer.zero_grad()
    scorer_optimizer.zero_grad()
    loss.backward()
    item_optimizer.step()
    scorer_optimizer.step()
