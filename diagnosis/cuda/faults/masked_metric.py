"""A boolean mask in a metric empties the queue, so the GPU idles through a read that it would
have hidden. Fixed: the metric multiplies by the mask."""

import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips


def foreground_loss(losses, labels):
    if "--fixed" in sys.argv:
        return (losses * (labels > 0)).sum()
    return losses[labels > 0].sum()


def read_shards(count):
    frames, labels = (tensor.pin_memory() for tensor in clips(32 * count).tensors)
    for batch in zip(frames.split(32), labels.split(32), strict=True):
        time.sleep(0.018)  # the file server's latency
        yield batch


model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
total = torch.zeros((), device="cuda")

for frames, labels in read_shards(50):
    frames, labels = frames.cuda(non_blocking=True), labels.cuda(non_blocking=True)
    losses = F.cross_entropy(model(frames), labels, reduction="none")
    optimizer.zero_grad()
    losses.mean().backward()
    optimizer.step()
    total += foreground_loss(losses.detach(), labels)
print(f"foreground loss {total.item():.3f}")
