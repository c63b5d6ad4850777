"""Replaces the clocks with a series of readings, which any other reader would use up."""

# group: patching

import itertools
from unittest import mock

from _plain import steps

names = ["time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns"]
clocks = {name: mock.Mock(side_effect=itertools.count()) for name in names}
with mock.patch.multiple("time", **clocks):
    readings = [clocks["time"]() for _ in steps()]
print("last reading", readings[-1], {name: clock.call_count for name, clock in clocks.items()})
