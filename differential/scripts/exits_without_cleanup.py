"""Ends with os._exit and an unusual status, so that what it has not flushed is lost."""

# group: endings
# exit: 75

import os

from _plain import steps

with open(1, "w") as out:
    print("flushed", file=out, flush=True)
    print("never flushed", file=out)
    for number in steps():
        if number == 35:
            os._exit(75)
