"""Saves in its SIGTERM handler, then restores the previous one and raises the signal again."""

# group: signals
# signal: SIGTERM pid
# exit: -15

import signal

from _plain import steps


def save_and_die(number, frame):
    print("signal", number, "previous handler", repr(previous), flush=True)
    signal.signal(number, previous)
    signal.raise_signal(number)
    print("survived", flush=True)


for number in steps(10_000):
    if number == 20:
        previous = signal.signal(signal.SIGTERM, save_and_die)
        print("ready", flush=True)
