"""A small validation ends each epoch, and takes about 3% of the GPU's time."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    correct = sum((model(x.cuda()).argmax(1) == y.cuda()).sum().item() for x, y in loader)
    model.train()
    return correct / len(loader.dataset)


model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
training = DataLoader(clips(20 * 32), batch_size=32, shuffle=True)
validation = DataLoader(clips(2 * 32), batch_size=32)

for epoch in range(3):
    for frames, labels in training:
        frames, labels = frames.cuda(), labels.cuda()
        loss = F.cross_entropy(model(frames), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: accuracy {evaluate(model, validation):.3f}")
