"""Trains under a TorchFunctionMode that counts every call, reads of shape and device included."""

# group: objects

import _tiny
import torch


class Census(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        names.append(torch.overrides.resolve_name(function) or function.__name__)
        return function(*args, **kwargs or {})


names = []
model, optimizer = _tiny.setup()
with Census():
    for batch in _tiny.loader():
        _tiny.train_on(model, optimizer, batch)
for name in sorted(set(names)):
    print(names.count(name), name)
