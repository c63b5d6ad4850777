"""Is stopped with Ctrl-Z and resumed with fg, and then needs the terminal back."""

# group: terminal
# keys: \x1a
# keys: fg\n
# keys: go on\n

import os
import signal

from _plain import steps

resumed = []
signal.signal(signal.SIGCONT, lambda number, frame: resumed.append(number))
for number in steps(10_000):
    if number == 15:
        print("ready", flush=True)
    if resumed:
        break
sum(steps(15))
print("resumed", len(resumed), "in the foreground", os.tcgetpgrp(0) == os.getpgrp())
print("ready", flush=True)
print("read", input(), "terminals", [os.isatty(descriptor) for descriptor in range(3)])
