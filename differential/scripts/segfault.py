"""Reads address 0 in the middle of its loop, and must die of SIGSEGV with nothing more said."""

# group: endings
# exit: -11
# report: killed

import ctypes

from _plain import steps

for number in steps():
    if number == 35:
        print("crashing", flush=True)
        ctypes.string_at(0)
