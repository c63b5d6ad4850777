"""Half precision with a GradScaler, whose check for overflow waits for the busy GPU."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, device_batches

model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scaler = torch.amp.GradScaler(init_scale=256)
batches = device_batches(5, 640)

for _ in range(10):
    for frames, labels in batches:
        with torch.autocast("cuda", dtype=torch.float16):
            loss = F.cross_entropy(model(frames), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
print(f"final loss {loss.item():.3f}")
