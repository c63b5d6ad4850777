"""Accelerate's loader copies each batch to the GPU, and waits there for the step before."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips

accelerator = Accelerator()
model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
loader = DataLoader(clips(50 * 10, frames=256), batch_size=10, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for frames, labels in loader:
    loss = F.cross_entropy(model(frames), labels)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
accelerator.print(f"final loss {loss.item():.3f}")
