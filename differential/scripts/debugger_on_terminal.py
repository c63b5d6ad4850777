"""Stops in pdb in the middle of its loop, where a typed command changes a variable."""

# group: terminal
# keys: !rate = 3\n
# keys: continue\n

import pdb

from _plain import steps

rate, total = 1, 0
for number in steps(40):
    if number == 20:
        debugger = pdb.Pdb(readrc=False)
        debugger.prompt = "ready\n"
        debugger.set_trace()
    total += rate
print("total", total)
