"""Has trace and profile functions, as a debugger does, which must stay set and see its calls."""

# group: patching

import sys
import threading

from _plain import steps

events, threads = [], set()


def hook(frame, event, argument):
    threads.add(threading.get_ident())
    if frame.f_code is forward.__code__:
        events.append(event)
        return hook
    return None


def forward(x):
    return abs(x)


for install in (threading.settrace, threading.setprofile, sys.settrace, sys.setprofile):
    install(hook)
for number in steps():
    forward(number)
print("still set", sys.gettrace() is hook, sys.getprofile() is hook)
sys.settrace(None)
sys.setprofile(None)
print({event: events.count(event) for event in events}, "threads", len(threads))
