"""The GPU is busy, but for half of the time with validation. Fixed: once, at the end."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips

STEPS = 60


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    correct = 0
    for frames, labels in loader:
        correct += (model(frames.cuda()).argmax(1) == labels.cuda()).sum()
    model.train()
    return correct.item() / len(loader.dataset)


model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
validation = DataLoader(clips(8 * 32), batch_size=32)
validate_every = STEPS if "--fixed" in sys.argv else 5

for step, (frames, labels) in enumerate(DataLoader(clips(STEPS * 16), batch_size=16), 1):
    frames, labels = frames.cuda(), labels.cuda()
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % validate_every == 0:
        print(f"step {step}: accuracy {evaluate(model, validation):.3f}")
