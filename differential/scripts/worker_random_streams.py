"""Shuffles, drops out and augments in workers, so one extra draw anywhere moves the weights."""

# group: random

import random

import _tiny
import numpy
import torch


def augment(rows):
    return torch.stack(rows) * random.random() + torch.rand(8) + numpy.random.rand()


model, optimizer = _tiny.setup()
model.insert(1, torch.nn.Dropout(0.3))
for persistent in (False, True):
    loader = _tiny.loader(
        10,
        shuffle=True,
        num_workers=2,
        multiprocessing_context="fork",
        collate_fn=augment,
        persistent_workers=persistent,
    )
    for _ in range(2):
        for batch in loader:
            _tiny.train_on(model, optimizer, batch)
print("next draw", torch.rand(1).item())
_tiny.print_weights(model)
