"""Leaves cycles whose __del__ notes its thread, with collections due at almost any allocation."""

# group: gc

import gc
import threading

from _plain import steps

main, on_main = threading.get_ident(), []


class Handle:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        on_main.append(threading.get_ident() == main)


gc.set_threshold(20, 2, 2)
for _ in steps():
    Handle()
gc.collect()
print("finalized", len(on_main), "on other threads", on_main.count(False))
