"""Pickles and inspects the functions that a profiler would wrap, as config libraries do."""

# group: copying

import inspect
import pickle

import _tiny
import torch
from torch.utils.data import DataLoader

model, optimizer = _tiny.setup()
for batch in _tiny.loader(10):
    _tiny.train_on(model, optimizer, batch)
for function in (
    torch.save,
    torch.autograd.backward,
    torch.autograd.grad,
    torch.Tensor.backward,
    torch.nn.Module.train,
    torch.optim.SGD.step,
    DataLoader.__iter__,
):
    same = pickle.loads(pickle.dumps(function)) is function
    names = list(inspect.signature(function).parameters)
    print(function.__module__, function.__qualname__, inspect.isfunction(function), same, names)
print("one save", torch.save is torch.serialization.save)
print("iterator", type(iter(_tiny.loader())).__name__)
