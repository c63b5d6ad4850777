"""Pickles a model, optimizer, scheduler and loader whole, into files that must name no profiler."""

# group: copying

import pickle
import zlib
from pathlib import Path

import _tiny
import torch

model, optimizer = _tiny.setup()
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
loader = _tiny.loader(shuffle=True)
for batch in loader:
    _tiny.train_on(model, optimizer, batch)
    scheduler.step()
for thing in (model, optimizer, scheduler, loader):
    print(type(thing).__name__, sorted(vars(thing)), b"stepwatch" in pickle.dumps(thing))
torch.save([model, optimizer], "whole.pt")
print("file", zlib.crc32(Path("whole.pt").read_bytes()))
