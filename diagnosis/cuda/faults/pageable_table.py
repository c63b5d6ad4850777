"""A table of 320 MB is copied from pageable memory on every step. Fixed: it stays on the GPU."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import CLASSES, FEATURES, ClipClassifier

ROWS = 1_250_000


def look_up(table, ids):
    return table.to("cuda")[ids]


table = torch.full((ROWS, FEATURES), 0.1)
if "--fixed" in sys.argv:
    table = table.to("cuda")
model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
all_ids = torch.randint(ROWS, (42, 29, 64), device="cuda")
all_labels = torch.randint(CLASSES, (42, 29), device="cuda")

for ids, labels in zip(all_ids, all_labels, strict=True):
    frames = look_up(table, ids)
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
