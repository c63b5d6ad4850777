"""A Python metric takes far longer than the GPU's step. Fixed: it is computed once, at the end."""

import random
import sys
from collections import deque
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import CLASSES, ClipClassifier, device_batches


def levenshtein(first, second):
    row = list(range(len(second) + 1))
    for at, left in enumerate(first, 1):
        above, row = row, [at]
        for column, right in enumerate(second):
            row.append(min(row[-1] + 1, above[column + 1] + 1, above[column] + (left != right)))
    return row[-1]


model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
reference = random.choices(range(CLASSES), k=360)
decoded = deque(reference, maxlen=len(reference))
batches = device_batches(50, 10)

for step, (frames, labels) in enumerate(batches, 1):
    logits = model(frames)
    decoded.extend(logits.argmax(1).tolist())
    loss = F.cross_entropy(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if "--fixed" not in sys.argv or step == len(batches):
        print(f"step {step}: distance {levenshtein(reference, decoded)}")
print(f"final loss {loss.item():.3f}")
