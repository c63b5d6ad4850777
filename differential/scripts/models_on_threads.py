"""Trains two models on two threads that share a loader, while the main one is under no_grad."""

# group: threads

from concurrent.futures import ThreadPoolExecutor

import _tiny
import torch

loader = _tiny.loader(generator=torch.Generator())


def fit(model, optimizer):
    for batch in loader:
        _tiny.train_on(model, optimizer, batch)
    return model


with ThreadPoolExecutor(2) as pool, torch.no_grad():
    pairs = [_tiny.setup(), _tiny.setup()]
    for job in [pool.submit(fit, *pair) for pair in pairs]:
        _tiny.print_weights(job.result())
    print("grad mode here", torch.is_grad_enabled())
