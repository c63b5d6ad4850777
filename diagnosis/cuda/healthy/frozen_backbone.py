"""Nearly all of a step is a frozen backbone, in eval mode and without gradients. It is training."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips

pretrained = ClipClassifier(depth=8)
backbone = pretrained.backbone.eval().requires_grad_(False)
head = pretrained.head
optimizer = torch.optim.AdamW(head.parameters())

for frames, labels in DataLoader(clips(50 * 16, frames=256), batch_size=16, shuffle=True):
    frames, labels = frames.cuda(), labels.cuda()
    with torch.no_grad():
        features = backbone(frames).mean(1)
    loss = F.cross_entropy(head(features), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
