"""Forks and calls os.wait() until no child is left, which any extra child would hang."""

# group: processes

import os
import signal

from _plain import steps

notices, statuses = [], []
signal.signal(signal.SIGCHLD, lambda number, frame: notices.append(number))
for number in steps(8, pause_s=0.12):
    if os.fork() == 0:
        os._exit(number)
    try:
        while True:
            statuses.append(os.waitstatus_to_exitcode(os.wait()[1]))
    except ChildProcessError:
        pass
print("statuses", statuses, "SIGCHLD", len(notices))
