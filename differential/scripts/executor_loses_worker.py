"""Hands steps to a process pool, and recovers when one of its workers is killed."""

# group: processes

import multiprocessing
import os
import signal
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from _plain import steps


def evaluate(count):
    if count < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return sum(steps(count))


for counts in ([15, 16, 17], [-1], [18]):
    try:
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
            print(list(pool.map(evaluate, counts)))
    except BrokenExecutor as error:
        print(type(error).__name__)
print("children", multiprocessing.active_children())
