"""A Python metric runs on every step, wholly behind the work that the GPU has queued."""

import sys
from collections import deque
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips


def label_agreement(labels):
    """The share of pairs of recent examples that have the same label."""
    return sum(first == second for first in labels for second in labels) / len(labels) ** 2


model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
recent = deque([0] * 450, maxlen=450)

for step, (frames, labels) in enumerate(DataLoader(clips(45 * 12, frames=256), batch_size=12)):
    loss = F.cross_entropy(model(frames.cuda()), labels.cuda())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    recent.extend(labels.tolist())
    agreement = label_agreement(recent)
    print(f"step {step}: agreement {agreement:.3f}, loss {loss.item():.3f}")
