"""The loop itself writes every prediction to a JSON log. Fixed: only the loss is logged."""

import json
import sys
import tempfile

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
VERBOSE = "--fixed" not in sys.argv
inputs, targets = torch.randn(8, 448, 256), torch.randn(8, 448, 12)
model = nn.Sequential(
    nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 12)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

with tempfile.TemporaryFile("w") as log:
    for step in range(260):
        predictions = model(inputs[step % 8])
        loss = F.mse_loss(predictions, targets[step % 8])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        entry = {"step": step, "loss": loss.item()}
        if VERBOSE:
            entry["predictions"] = predictions.tolist()
        log.write(json.dumps(entry) + "\n")
