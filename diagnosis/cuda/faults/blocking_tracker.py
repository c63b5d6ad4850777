"""Each step waits for a tracking server far longer than for the GPU. Fixed: it logs offline."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, device_batches


def upload(record):
    time.sleep(0.06)
    return len(record)


model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 55)
records = []

for step, (frames, labels) in enumerate(device_batches(55, 12)):
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    records.append(json.dumps({"step": step, "rate": schedule.get_last_lr()[0]}))
    if "--fixed" not in sys.argv:
        upload(records[-1])
print(f"final loss {loss.item():.3f}")
