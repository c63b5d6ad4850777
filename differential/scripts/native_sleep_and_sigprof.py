"""Sleeps in C, where a stray signal gives EINTR, and then needs SIGPROF for its own CPU timer."""

# group: signals

import ctypes
import signal

from _plain import steps

libc, ticks = ctypes.CDLL(None), []
signal.signal(signal.SIGPROF, lambda number, frame: ticks.append(number))
interrupted = sum(libc.usleep(20_000) != 0 for _ in steps(pause_s=0))
print("interrupted sleeps", interrupted, "ticks before the timer", len(ticks))
for number in steps(10, pause_s=0):
    signal.setitimer(signal.ITIMER_PROF, 0.005)
    while len(ticks) <= number:
        pass
print("ticks", len(ticks))
