"""Pops the gc callback that it appended before the loop, and later empties the list."""

# group: gc

import gc

from _plain import steps

collections = []
gc.disable()
gc.callbacks.append(lambda phase, info: collections.append(phase))
for number in steps():
    if number == 20:
        gc.callbacks.pop()
    if number == 35:
        gc.callbacks.clear()
    gc.collect(0)
print("calls", len(collections))
