"""Trains a CNN on rendered views, under a cap on its address space.

Each step's View and its Shader point at each other, so the view's image outlives the step until
Python's cycle collector runs. It counts objects, not bytes, and memory runs out first. The cap is
1.5 GB above the size after the first step; the run ends in an allocation error.
"""

import resource
import sys
import weakref

import psutil
import torch
from torch import nn

FIXED = "--fixed" in sys.argv
STEPS = 40
torch.set_num_threads(1)


class Shader:
    def __init__(self, view):
        self.view = weakref.proxy(view) if FIXED else view  # leaks

    def pixels(self):
        return self.view.image[:, ::8, ::8].unsqueeze(0)


class View:
    def __init__(self):
        self.image = torch.rand(3, 1, 1).repeat(1, 2560, 2560)
        self.shader = Shader(self)  # leaks


model = nn.Sequential(
    nn.Conv2d(3, 32, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(32, 32, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(32, 3, 3, padding=1),
)
opt = torch.optim.Adam(model.parameters(), 1e-3)

for step in range(STEPS):
    view = View()
    target = view.shader.pixels()
    loss = (model(target) - target).abs().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step == 0:
        cap = psutil.Process().memory_info().vms + 1_500_000_000
        resource.setrlimit(resource.RLIMIT_AS, (cap, resource.getrlimit(resource.RLIMIT_AS)[1]))
print(f"loss {loss.item():.4f}")
