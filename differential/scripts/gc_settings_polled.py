"""Changes the collector's settings in each step, and polls them for changes by others."""

# group: gc

import gc
import sys
import time

from _plain import steps

sys.setswitchinterval(1e-5)  # lets it look in the middle of another thread's work
surprises = set()
for number in steps(pause_s=0):
    (gc.disable if number % 3 == 0 else gc.enable)()
    gc.set_threshold(500 + number, 7, 9)
    until = time.monotonic() + 0.02
    while time.monotonic() < until:
        if gc.isenabled() != bool(number % 3):
            surprises.add("enabled")
        if gc.get_threshold()[:2] != (500 + number, 7):
            surprises.add("thresholds")
print("surprises", sorted(surprises), "switch interval", sys.getswitchinterval())
