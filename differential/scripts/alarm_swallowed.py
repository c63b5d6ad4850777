"""Raises timeouts from a SIGALRM handler, in a loop that opens and drops a loader's iterator."""

# group: known

import random
import signal
import sys
import time

import torch


def handler(number, frame):
    raise TimeoutError


signal.signal(signal.SIGALRM, handler)
loader, discarded = torch.utils.data.DataLoader(torch.ones(8, 8), batch_size=8), []
# The first fetch imports modules, and importlib has weakref callbacks of its own.
next(iter(loader))
sys.unraisablehook = lambda details: discarded.append(details.exc_type)
for _ in range(5000):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 5e-4))
        started = time.monotonic()
        while time.monotonic() - started < 0.05:
            next(iter(loader))
    except TimeoutError:
        pass
print("discarded", len(discarded))
