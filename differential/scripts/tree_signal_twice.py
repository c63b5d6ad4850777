"""Abandons its checkpoint at a second SIGTERM, and is stopped process by process."""

# group: known
# signal: SIGTERM tree

import signal
import sys
import time

signals = []


def handler(number, frame):
    signals.append(number)
    if len(signals) > 1:
        sys.exit("second signal: quitting without a checkpoint")


signal.signal(signal.SIGTERM, handler)
print("ready", flush=True)
while not signals:
    time.sleep(0.01)
time.sleep(0.5)  # saving
print("signals", signals)
