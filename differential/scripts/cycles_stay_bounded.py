"""Makes cyclic garbage all the time, and relies on automatic collections to bound its memory."""

# group: gc

from _plain import steps


class Activation:
    alive = 0

    def __init__(self):
        self.graph = [self]
        Activation.alive += 1

    def __del__(self):
        Activation.alive -= 1


peak = 0
for _ in steps():
    for _ in range(2000):
        Activation()
    peak = max(peak, Activation.alive)
print("under a tenth was alive at once", peak < 10_000)
