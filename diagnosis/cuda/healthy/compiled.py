"""A model is compiled once, on its first step, and then keeps the GPU busy."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips

model = torch.compile(ClipClassifier())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

for frames, labels in DataLoader(clips(150 * 32), batch_size=32):
    frames, labels = frames.cuda(), labels.cuda()
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
