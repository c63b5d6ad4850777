"""Four micro-batches make a step, with clipping and a schedule. The norm is read each step."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips

ACCUMULATE = 4

model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 45)
loader = DataLoader(clips(45 * ACCUMULATE * 12), batch_size=12, pin_memory=True)
norms = []

for index, (frames, labels) in enumerate(loader, 1):
    frames, labels = frames.cuda(non_blocking=True), labels.cuda(non_blocking=True)
    (F.cross_entropy(model(frames), labels) / ACCUMULATE).backward()
    if index % ACCUMULATE == 0:
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        norms.append(float(norm))
print(f"largest gradient norm {max(norms):.3f}")
