"""Raises from a timer's handler at any point of a tight loop of spans and steps, and loses none."""

# group: signals

import signal
import time

import stepwatch


class Deadline(Exception):
    pass


def expire(number, frame):
    raise Deadline


def attempt(after_s):
    try:
        signal.setitimer(signal.ITIMER_REAL, after_s)
        until = time.monotonic() + 5
        while time.monotonic() < until:
            with stepwatch.span("work"):
                stepwatch.step()
    except Deadline:
        return True
    return False


signal.signal(signal.SIGALRM, expire)
print("all caught", all(attempt(1e-4 + number * 2e-7) for number in range(1500)))
