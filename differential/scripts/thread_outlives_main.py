"""Trains on a thread with a small stack after the main thread has ended, beside a daemon."""

# group: threads

import threading

from _plain import steps


def train():
    threading.main_thread().join()
    print("total", sum(steps()))


def heartbeat():
    for _ in steps(10_000, pause_s=0.005):
        pass


threading.stack_size(256 * 1024)
threading.Thread(target=train).start()
threading.Thread(target=heartbeat, daemon=True).start()
print("the main thread ends")
