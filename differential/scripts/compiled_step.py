"""Compiles a whole training step, and counts the graphs, which a break or a guard would add to."""

# group: copying
# limit: our hook makes the break that the optimizer would make, and Dynamo counts it differently

import time

import _tiny
import torch
from torch._dynamo.utils import counters

model, optimizer = _tiny.setup()


@torch.compile(backend="eager")
def train_step(batch):
    optimizer.zero_grad()
    model.train()
    model(batch).square().mean().backward()
    optimizer.step()


for batch in _tiny.loader():
    train_step(batch)
    time.sleep(0.02)
print("graphs", counters["stats"]["unique_graphs"], "calls", counters["stats"]["calls_captured"])
print("breaks", sum(counters["graph_break"].values()))
_tiny.print_weights(model)
