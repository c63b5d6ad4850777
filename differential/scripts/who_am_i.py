"""Checks its parent, group and session, as scripts do before they signal a launcher or a group."""

# group: surroundings

import os

import psutil
from _plain import steps

sum(steps(20))
me = psutil.Process()
print("leads its group", os.getpgrp() == me.pid, "and its session", os.getsid(0) == me.pid)
print("the runner is its parent", any(word.endswith("run.py") for word in me.parent().cmdline()))
print("children", [child.name() for child in me.children(recursive=True)])
print("command", [os.path.basename(word) for word in me.cmdline()[1:]], "nice", me.nice())
