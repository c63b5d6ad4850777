"""Run by each process that a test starts. Collections are a third of a short process's time."""

import atexit
import gc
import sys

gc.set_threshold(500_000)
atexit.register(gc.freeze)

# The tests' scripts have no `__main__` guard, and those that want another start method name it.
if sys.version_info >= (3, 14):
    import multiprocessing

    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")
