"""Trains, validates and saves under a TorchDispatchMode that keeps the order of the operators."""

# group: objects

import zlib

import _tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(str(operator))
        return operator(*args, **kwargs or {})


model, optimizer = _tiny.setup()
with Tape() as tape:
    for batch in _tiny.loader(30):
        _tiny.train_on(model, optimizer, batch)
    model.eval()
    with torch.no_grad():
        losses = [_tiny.loss_of(model, batch) for batch in _tiny.loader(10)]
    torch.save(model.state_dict(), "model.pt")
print(len(tape.operators), "operators", zlib.crc32(" ".join(tape.operators).encode()))
