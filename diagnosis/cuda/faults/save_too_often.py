"""The model and its optimizer, 50 MB, are saved every other step. Fixed: once, at the end."""

import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, device_batches

STEPS = 60


def save_checkpoint(model, optimizer, path):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


model = ClipClassifier(width=1024)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
save_every = STEPS if "--fixed" in sys.argv else 2

with tempfile.TemporaryDirectory() as folder:
    for step, (frames, labels) in enumerate(device_batches(STEPS, 256), 1):
        loss = F.cross_entropy(model(frames), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % save_every == 0:
            save_checkpoint(model, optimizer, Path(folder) / "last.pt")
