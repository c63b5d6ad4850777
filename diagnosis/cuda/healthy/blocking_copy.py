"""Each small batch goes over by a blocking copy, which waits for the step before it."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips

model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
loader = DataLoader(clips(60 * 32), batch_size=32, shuffle=True)

for frames, labels in loader:
    frames, labels = frames.to("cuda"), labels.to("cuda")
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
