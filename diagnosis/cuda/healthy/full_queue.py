"""No DataLoader and no wait: the host runs ahead until the launch queue is full."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips

model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
frames, labels = clips(4096, device="cuda").tensors

for _ in range(120):
    chosen = torch.randint(len(frames), (16,), device="cuda")
    loss = F.cross_entropy(model(frames[chosen]), labels[chosen])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
