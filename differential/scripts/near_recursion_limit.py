"""Finds how deep it can recurse, and then takes steps from close to that limit."""

# group: threads

import sys

from _plain import steps


def depth():
    try:
        return depth() + 1
    except RecursionError:
        return 0


def descend(levels):
    return descend(levels - 1) if levels else sum(steps())


sys.setrecursionlimit(400)
room = 12 if sys.version_info >= (3, 11) else 20  # where calls in C count too
print("depth", depth(), "total", descend(depth() - room), "limit", sys.getrecursionlimit())
