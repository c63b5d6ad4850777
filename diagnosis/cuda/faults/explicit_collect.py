"""The GPU idles through a full garbage collection every fourth step. Fixed: none is asked for."""

import gc
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, device_batches


def free_memory():
    gc.collect()


model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
losses = []

for step, (frames, labels) in enumerate(device_batches(48, 16)):
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if "--fixed" not in sys.argv and step % 4 == 0:
        free_memory()
print(f"mean loss {sum(losses) / len(losses):.3f}")
