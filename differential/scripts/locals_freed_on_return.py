"""Expects a function's locals to be freed as it returns, which a sampled frame would delay."""

# group: gc

import time
import weakref

from _plain import steps


def forward():
    activations = {1, 2, 3}
    time.sleep(0.002)
    sum(range(20_000))
    return weakref.ref(activations)


print("outlived the call", sum(forward()() is not None for _ in steps(300, pause_s=0)))
