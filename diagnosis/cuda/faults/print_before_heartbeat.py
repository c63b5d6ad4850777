"""`print(loss)` empties the queue, so the GPU idles through a heartbeat that it would have hidden.
Fixed: only the step is printed."""

import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, device_batches


def show_progress(step, loss):
    if "--fixed" in sys.argv:
        print(step)
    else:
        print(step, loss)


def send_heartbeat():
    time.sleep(0.018)


model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for step, (frames, labels) in enumerate(device_batches(50, 32)):
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    show_progress(step, loss)
    send_heartbeat()
print(f"final loss {loss.item():.3f}")
