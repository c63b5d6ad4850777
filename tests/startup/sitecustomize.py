"""Run by each process that a test starts. Collections are a third of a short process's time."""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
