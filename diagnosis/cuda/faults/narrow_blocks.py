"""The kernels of 24 narrow blocks end faster than they are launched. Fixed: larger batches."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ResidualClassifier, device_batches

SAMPLES = 3840
batch_size = 192 if "--fixed" in sys.argv else 16

model = ResidualClassifier(width=128, depth=24)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for frames, labels in device_batches(SAMPLES // batch_size, batch_size):
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
