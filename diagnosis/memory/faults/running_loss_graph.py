"""Trains an unrolled recurrent forecaster.

The running total adds the loss tensor itself, so every step's long chain of graph nodes stays.
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
STEPS, HORIZON = 300, 80
torch.set_num_threads(1)


class Forecaster(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.width = width
        self.cell = nn.GRUCell(1, width)
        self.head = nn.Linear(width, 1)

    def forward(self, series):
        state = series.new_zeros(len(series), self.width)
        outputs = []
        for value in series.unbind(1):
            state = self.cell(value, state)
            outputs.append(self.head(state))
        return torch.stack(outputs, dim=1)


model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
total_loss = 0.0
for step in range(1, STEPS + 1):
    series = torch.sin(torch.arange(HORIZON + 1) * torch.rand(16, 1)).unsqueeze(-1)
    loss = nn.functional.mse_loss(model(series[:, :-1]), series[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    total_loss += loss.item() if FIXED else loss  # leaks
    if step % 50 == 0:
        print(f"step {step}: mean loss {total_loss / step:.4f}")
