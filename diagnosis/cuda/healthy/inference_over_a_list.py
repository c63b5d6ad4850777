"""Inference with no loader, where the host waits for each request's labels."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import FEATURES, ClipClassifier

model = ClipClassifier().eval()
requests = [torch.randn(32, 64, FEATURES) for _ in range(160)]

labels = []
with torch.inference_mode():
    for frames in requests:
        logits = model(frames.cuda())
        labels += logits.argmax(-1).tolist()
print(f"{len(labels)} labels")
