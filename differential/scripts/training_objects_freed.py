"""Drops batches, loaders, models and optimizers with the collector off, and expects them freed."""

# group: gc

import gc
import weakref

import _tiny


def trial():
    model, optimizer = _tiny.setup()
    loader = _tiny.loader(12)
    for batch in loader:
        _tiny.train_on(model, optimizer, batch)
    things = [batch, loader, loader.dataset, model, model[0].weight, optimizer]
    return [weakref.ref(thing) for thing in things]


trial()  # torch's lazy imports leave cycles that hold the first trial's frames
gc.disable()
for _ in range(3):
    print("alive", [type(ref()).__name__ for ref in trial() if ref() is not None])
