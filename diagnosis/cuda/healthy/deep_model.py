"""One step has more launches than the queue holds, and its kernels are long enough to fill it."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ResidualClassifier, device_batches

model = ResidualClassifier(width=512, depth=72)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

for frames, labels in device_batches(40, 32):
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
