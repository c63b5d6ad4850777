"""The host waits for the busy GPU inside the formatting of a tensor."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, device_batches

model = ClipClassifier()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

for frames, labels in device_batches(45, 48):
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss)
