"""Asks a question at the first Ctrl-C on its terminal, and dies of a second one."""

# group: terminal
# keys: \x03
# keys: no\n
# keys: \x03
# exit: 130

import signal
import sys

from _plain import steps


def train():
    for number in steps(10_000):
        if number == 15:
            print("ready", flush=True)


try:
    train()
except KeyboardInterrupt:
    print("interrupted, and ready", flush=True)
    print("stop?", sys.stdin.readline().strip())
signal.signal(signal.SIGINT, signal.SIG_DFL)
train()
