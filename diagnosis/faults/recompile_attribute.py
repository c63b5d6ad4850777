"""A compiled module guards on a string that names the stage. Fixed: the name stays the same."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.set_num_threads(1)
torch._dynamo.config.recompile_limit = 64


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(8))
        self.stage = "stage-0"

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).relu()
        return x if self.stage.startswith("stage") else x.tanh()


tower = Tower()
compiled = torch.compile(tower, backend="eager")
optimizer = torch.optim.SGD(tower.parameters(), lr=1e-4)
for step, x in enumerate(DataLoader(torch.randn(16 * 300, 16, 256), batch_size=16)):
    if "--fixed" not in sys.argv:
        tower.stage = f"stage-{step // 10}"
    optimizer.zero_grad()
    F.mse_loss(compiled(x), x).backward()
    optimizer.step()
