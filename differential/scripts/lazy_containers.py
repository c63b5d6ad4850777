"""Has batches that are subclasses of dict and list, and draw random numbers when they are read."""

# group: objects

import _tiny
import torch


class Masked(dict):
    def __getitem__(self, key):
        return torch.dropout(super().__getitem__(key), 0.2, True)

    def values(self):
        return [self[key] for key in self]

    def items(self):
        return [(key, self[key]) for key in self]

    def get(self, key, default=None):
        return self[key] if key in self else default  # noqa: SIM401


class Views(list):
    def __getitem__(self, index):
        return super().__getitem__(index) + torch.rand(())

    def __iter__(self):
        return (self[index] for index in range(len(self)))


model, optimizer = _tiny.setup()
for batch in _tiny.loader(20, collate_fn=lambda rows: Masked(input_ids=torch.stack(rows))):
    _tiny.train_on(model, optimizer, batch["input_ids"])
for batch in _tiny.loader(20, collate_fn=lambda rows: Views([torch.stack(rows)])):
    _tiny.train_on(model, optimizer, batch[0])
_tiny.print_weights(model)
