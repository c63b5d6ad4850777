"""Restores the default for SIGPIPE and writes to a reader that has gone, as under `| head`."""

# group: endings
# exit: -13

import os
import signal

from _plain import steps

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
reader, writer = os.pipe()
os.dup2(writer, 1)
for number in steps():
    if number == 30:
        os.write(2, os.read(reader, 1000))
        os.close(reader)
    print(number, flush=True)
