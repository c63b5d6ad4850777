"""The host waits in `loss.item()` on every step, and has next to nothing to do after it."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, device_batches

model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
losses = []

for frames, labels in device_batches(50, 40):
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"mean loss {sum(losses) / len(losses):.3f}")
