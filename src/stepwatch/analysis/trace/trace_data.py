"""`TraceData`: one trace, from which all of its tables and findings are worked out."""

from functools import cached_property

import numpy as np

from stepwatch.analysis.trace.callers import Callers
from stepwatch.analysis.trace.exposure import on_a_device
from stepwatch.analysis.trace.flops import Flops, count_flops
from stepwatch.analysis.trace.host import HostTree
from stepwatch.analysis.trace.intervals import Intervals
from stepwatch.analysis.trace.timeline import TraceTimeline
from stepwatch.analysis.trace.tree import Amounts, Mask
from stepwatch.analysis.trace.work import DeviceWork
from stepwatch.traces.columns import Ids, TraceColumns


class TraceData:
    """A trace's host events, device work and steps, with what its tables share worked out once."""

    def __init__(self, columns: TraceColumns) -> None:
        self.columns = columns
        self.host = HostTree(columns)
        self.work = DeviceWork(self.host)
        self.callers = Callers(self.host)

    @cached_property
    def timeline(self) -> TraceTimeline:
        return TraceTimeline(self.host)

    @cached_property
    def flops(self) -> Flops | None:
        return count_flops(self.host)

    @cached_property
    def devices(self) -> dict[int, Mask]:
        """For each device's index, a mask of its work."""
        device = self.work.rows.device
        return {index: device == index for index in np.unique(device).tolist()}

    @cached_property
    def device_time(self) -> Amounts | None:
        work = self.work
        return Amounts(work.operator, work.end - work.start) if len(work) else None

    @cached_property
    def allocator(self) -> Ids:
        """The row in which each allocation was made."""
        allocations = self.columns.allocations
        return self.host.tree.around(allocations.thread, allocations.time_ns)

    def memory(self, on_device: bool) -> Amounts | None:
        allocations = self.columns.allocations
        mask = (allocations.device >= 0) == on_device
        return Amounts(self.allocator[mask], allocations.change_bytes[mask]) if mask.any() else None

    @cached_property
    def window(self) -> Intervals:
        """The time that savings are shares of: the steps, and the device's work for them."""
        work, timeline = self.work, self.timeline
        if not len(work):
            return timeline.loop
        start_ns, end_ns = work.start[0], work.end.max()
        if (last := timeline.step_at(work.asked_ns).max()) >= 0:
            start_ns, end_ns = timeline.step_start[0], max(end_ns, timeline.step_end[last])
        return Intervals.between(start_ns, end_ns)

    @cached_property
    def holding_up(self) -> dict[int, Intervals]:
        """For each device, the time in which communication alone kept training from going on."""
        return {at: on_a_device(self.host, self.work, mask) for at, mask in self.devices.items()}
