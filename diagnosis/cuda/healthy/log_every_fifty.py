"""The loss is summed on the GPU and read every 50th step, which looks long only to the host."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, device_batches

model = ClipClassifier()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
running = torch.zeros((), device="cuda")

for step, (frames, labels) in enumerate(device_batches(200, 10), 1):
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    running += loss.detach()
    if step % 50 == 0:
        print(f"step {step}: loss {running.item() / 50:.3f}")
        running.zero_()
