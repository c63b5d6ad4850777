"""Has batches that count each attribute read, and each call of len, bool, iter or repr."""

# group: objects

import collections

import _tiny
import torch

calls = collections.Counter()


def counted(name, result):
    def method(self, *arguments):
        calls[name] += 1
        return result

    return method


class Batch:
    __len__, __bool__ = counted("len", 4), counted("bool", True)
    __iter__, __repr__ = counted("iter", iter(())), counted("repr", "Batch")
    __eq__, __hash__ = counted("eq", False), counted("hash", 0)

    def __init__(self, rows):
        self.inputs = torch.stack(rows)

    def __getattribute__(self, name):
        calls[name] += 1
        return super().__getattribute__(name)


model, optimizer = _tiny.setup()
for batch in _tiny.loader(collate_fn=Batch):
    _tiny.train_on(model, optimizer, batch.inputs)
print(sorted(calls.items()))
_tiny.print_weights(model)
