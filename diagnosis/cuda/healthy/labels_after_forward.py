"""The labels are copied after the model's call, so the host waits there for the forward pass."""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips

device = torch.device("cuda")
model = ClipClassifier()
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for x, y in DataLoader(clips(50 * 40), batch_size=40, shuffle=True):
    optimizer.zero_grad()
    logits = model(x.to(device))
    loss = criterion(logits, y.to(device))
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
