"""Prints from atexit, finalize, a generator and __del__ as it ends, and takes steps in atexit."""

# group: endings
# exit: 1

import atexit
import sys
import weakref

atexit.register(lambda: print("first registered, last run", sum(steps(5))))

from _plain import steps


class Writer:
    def __del__(self, say=print):
        say("__del__")


def batches():
    try:
        yield from steps()
    finally:
        print("generator closed")


writer = Writer()
weakref.finalize(writer, print, "finalize")
atexit.register(print, "last registered, first run")
for number in batches():
    if number == 30:
        sys.exit("the loss is NaN")
