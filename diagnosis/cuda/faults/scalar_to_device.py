"""`torch.tensor(..., device=)` empties the queue, so the GPU idles through Python that it would
have hidden. Fixed: `torch.full`, which copies nothing."""

import random
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, device_batches


def temperature_at(step):
    value = 1 + 0.95**step
    if "--fixed" in sys.argv:
        return torch.full((), value, device="cuda")
    return torch.tensor(value, device="cuda")


def choose_batch(visits):
    """One of the batches that were seen least."""
    draws = [(visits[index % len(visits)] + random.random(), index) for index in range(58_000)]
    return min(draws)[1] % len(visits)


model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
batches = device_batches(20, 32)
visits = [0] * len(batches)

for step in range(50):
    temperature = temperature_at(step)
    chosen = choose_batch(visits)
    visits[chosen] += 1
    frames, labels = batches[chosen]
    loss = F.cross_entropy(model(frames) / temperature, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
