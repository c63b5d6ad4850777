"""Forks 120 children that take a step each, so some fork while another thread has a lock."""

# group: processes

import os
import sys
import warnings

from _plain import steps

warnings.simplefilter("always")  # Python 3.12 warns about a fork in a process with threads
forks, failures = [], 0
os.register_at_fork(before=lambda: forks.append(None))
for number in steps(120, pause_s=0.002):
    if (child := os.fork()) == 0:
        sum(steps(1, pause_s=0))
        (os._exit if number % 30 else sys.exit)(0)
    failures += os.waitpid(child, 0)[1] != 0
print("forks", len(forks), "failures", failures)
