"""Ignores SIGHUP, as under nohup, and outlasts one that is sent to every process of its tree."""

# group: signals
# signal: SIGHUP tree
# report: complete

import signal

from _plain import steps

signal.signal(signal.SIGHUP, signal.SIG_IGN)
for number in steps(70):
    if number == 10:
        print("ready", flush=True)
print("last step", number)
