"""A recurrent cell, unrolled in Python, launches many small kernels. Fixed: larger batches."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import CLASSES, FEATURES, device_batches

SAMPLES = 25_600


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(FEATURES, 768, device="cuda")
        self.head = nn.Linear(768, CLASSES, device="cuda")

    def forward(self, frames):
        hidden = None
        for frame in frames.unbind(1):
            hidden = self.cell(frame, hidden)
        return self.head(hidden)


batch_size = 512 if "--fixed" in sys.argv else 64
model = Recurrent()
optimizer = torch.optim.Adam(model.parameters())

for frames, labels in device_batches(SAMPLES // batch_size, batch_size, frames=40):
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
