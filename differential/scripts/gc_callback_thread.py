"""Keeps a gc callback that notes its thread, and checks that starts and stops come in pairs."""

# group: gc

import gc
import threading

from _plain import steps

threads, phases, kept = set(), [], []


def note(phase, info):
    threads.add(threading.get_ident())
    phases.append(phase)


gc.set_threshold(5)
gc.callbacks.append(note)
for _ in steps():
    kept.append([[] for _ in range(20)])
gc.callbacks.remove(note)
print("only on the main thread", threads == {threading.get_ident()})
print("in pairs", phases == ["start", "stop"] * (len(phases) // 2))
