"""Gets an unhandled SIGTERM while threads compute, and must run no cleanup on its way out."""

# group: signals
# signal: SIGTERM group
# exit: -15

import atexit
import hashlib
import threading

from _plain import steps


def compress():
    while True:
        hashlib.sha256(bytes(100_000))


atexit.register(print, "atexit ran")
for _ in range(2):
    threading.Thread(target=compress).start()
try:
    for number in steps(10_000):
        if number == 15:
            print("ready", flush=True)
finally:
    print("finally ran", flush=True)
