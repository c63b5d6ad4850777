"""Checkpoints at a SIGUSR1 that is sent to its whole group, and goes on training."""

# group: signals
# signal: SIGUSR1 group

import signal

from _plain import steps

received = []
signal.signal(signal.SIGUSR1, lambda number, frame: received.append(signal.Signals(number).name))
for number in steps(10_000):
    if number == 20:
        print("ready", flush=True)
    if received:
        break
print("more steps", len(list(steps(30))), "signals", received)
