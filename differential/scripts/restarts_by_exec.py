"""Restarts itself with exec in mid-loop, and checks its pid, signal mask and descriptors."""

# group: processes

import os
import signal
import sys

from _plain import steps

if len(sys.argv) == 1:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    for number in steps():
        if number == 25:
            os.execv(sys.executable, [sys.executable, __file__, str(os.getpid())])
print("same pid", sys.argv[1] == str(os.getpid()), "descriptors", os.listdir("/proc/self/fd"))
print(signal.pthread_sigmask(signal.SIG_BLOCK, []), repr(signal.getsignal(signal.SIGTERM)))
print("total", sum(steps(25)))
