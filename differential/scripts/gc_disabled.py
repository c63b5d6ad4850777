"""Turns the collector off, as large jobs do, and expects no collection until it asks for one."""

# group: gc

import gc
import weakref

from _plain import steps


class Node:
    pass


gc.disable()
before = [generation["collections"] for generation in gc.get_stats()]
nodes, states = weakref.WeakSet(), set()
for _ in steps():
    node = Node()
    node.cycle = node
    nodes.add(node)
    states.add(gc.isenabled())
print("enabled", states, "garbage", len(nodes))
print("no collection", before == [generation["collections"] for generation in gc.get_stats()])
gc.collect()
print("after collecting", len(nodes))
