"""Each trial of a sweep parses the same table again. Fixed: once, before the first."""

import sys
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import CLASSES, FEATURES, ClipClassifier

LINES = [",".join(str(at * column % 97 / 97) for column in range(FEATURES)) for at in range(1024)]


def parse_table():
    rows = [[float(cell) for cell in line.split(",")] for line in LINES * 32]
    return torch.tensor(rows).view(-1, 64, FEATURES)


def trial(rate):
    frames = load().cuda()
    labels = torch.randint(CLASSES, (len(frames),), device="cuda")
    model = ClipClassifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    for batch, wanted in zip(frames.split(16), labels.split(16), strict=True):
        loss = F.cross_entropy(model(batch), wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


load = cache(parse_table) if "--fixed" in sys.argv else parse_table
print(f"best loss {min(trial(rate) for rate in (1e-2, 3e-3, 1e-3, 3e-4, 1e-4)):.3f}")
