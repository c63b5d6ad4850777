"""Trains a multi-label classifier and tracks its AUROC.

An exact AUROC keeps every prediction and target it is given, and the loop never resets it.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MultilabelAUROC

FIXED = "--fixed" in sys.argv
EPOCHS, LABELS = 24, 400
torch.set_num_threads(1)

model = nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, LABELS))
opt = torch.optim.Adam(model.parameters(), 1e-3)
data = TensorDataset(torch.randn(5120, 128), (torch.rand(5120, LABELS) < 0.1).long())
loader = DataLoader(data, batch_size=256, shuffle=True)
auroc = MultilabelAUROC(num_labels=LABELS, validate_args=False)

for _epoch in range(EPOCHS):
    for x, y in loader:
        logits = model(x)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, y.float())
        opt.zero_grad()
        loss.backward()
        opt.step()
        auroc.update(logits.detach().sigmoid(), y)  # leaks
    if FIXED:
        auroc.reset()
print(f"loss {loss.item():.4f}")
