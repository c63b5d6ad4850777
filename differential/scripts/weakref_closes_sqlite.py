"""Closes SQLite connections from weakref callbacks, which raises on any thread but their own."""

# group: gc

import gc
import sqlite3
import weakref

from _plain import steps


class Shard:
    def __init__(self):
        self.connection = sqlite3.connect(":memory:")
        self.reader = self.read  # a cycle, so only a collection frees it
        self.closing = weakref.finalize(self, self.connection.close)

    def read(self, number):
        return self.connection.execute("select ? * 2", [number]).fetchone()[0]


gc.set_threshold(50)
print("total", sum(Shard().reader(number) for number in steps()))
