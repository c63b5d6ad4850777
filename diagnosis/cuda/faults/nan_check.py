"""`if torch.isnan(loss)` empties the queue, so the GPU idles through Python that it would have
hidden. Fixed: the NaNs are counted on the GPU."""

import math
import random
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, device_batches


def count_nan(loss):
    if "--fixed" in sys.argv:
        return torch.isnan(loss)
    if torch.isnan(loss):
        return 1
    return 0


def update_priorities(priorities):
    return [0.99 * priority + 0.01 * math.sqrt(priority) for priority in priorities]


model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
priorities = [random.random() for _ in range(170_000)]
nans = 0

for frames, labels in device_batches(50, 32):
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    nans += count_nan(loss)
    priorities = update_priorities(priorities)
print(f"{int(nans)} losses were NaN")
