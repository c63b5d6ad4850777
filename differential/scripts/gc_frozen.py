"""Freezes some garbage and not the rest, and expects only the rest to be freed."""

# group: gc

import gc

from _plain import steps


class Cache:
    def __init__(self, name):
        self.name, self.cycle = name, self

    def __del__(self):
        print("freed", self.name)


gc.disable()
Cache("frozen")
gc.freeze()
Cache("unfrozen")
for number in steps():
    if number == 40:
        print("collecting")
        gc.collect()
print("unfreezing")
gc.unfreeze()
gc.collect()
print("still frozen", gc.get_freeze_count())
