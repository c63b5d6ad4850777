"""Lets gevent monkey-patch threads and time before it trains."""

# group: known

from gevent import monkey

monkey.patch_all()

import time

import torch

model = torch.nn.Linear(8, 1)
for batch in torch.utils.data.DataLoader(torch.ones(64, 8), batch_size=8):
    model(batch).sum().backward()
    time.sleep(0.01)  # a wait, which lets other greenlets run
print("done")
