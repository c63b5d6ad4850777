"""Leaves Tcl interpreters in cycles, which abort the process if another thread frees them."""

# group: known

import time
import tkinter

import stepwatch


class Figure:
    def __init__(self):
        self.cycle, self.tk = self, tkinter.Tcl()


for step in stepwatch.iterate(range(100)):
    if step % 10 == 0:
        Figure()
    time.sleep(0.02)
    stepwatch.step()
print("done")
