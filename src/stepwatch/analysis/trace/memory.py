"""Each device's peak of memory, and the operators that allocated what was then in use."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.schema.trace import OUTSIDE, Holder, Memory
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.analysis.trace.tree import Rows
from stepwatch.traces.columns import Ints


def memory_peaks(trace: TraceData) -> list[Memory]:
    peaks = [_peak(trace, *each) for each in _by_device(trace)]
    return sorted(peaks, key=lambda each: -each.peak_bytes)


def memory_levels(trace: TraceData) -> Iterator[tuple[str, Ints, Ints]]:
    """Each place, with the times at which its allocated bytes changed, and to what."""
    for device, rows, level in _by_device(trace):
        place = "host" if device < 0 else f"device {device}"
        yield place, trace.columns.allocations.time_ns[rows], level


def _by_device(trace: TraceData) -> Iterator[tuple[int, Rows, Ints]]:
    allocations = trace.columns.allocations
    order = np.argsort(allocations.time_ns, kind="stable")
    for device in np.unique(allocations.device).tolist():
        rows = order[allocations.device[order] == device]
        level = allocations.allocated_bytes[rows]
        # The oldest traces give only changes.
        yield device, rows, level if level.min() >= 0 else allocations.change_bytes[rows].cumsum()


def _peak(trace: TraceData, device: int, rows: Rows, level: Ints) -> Memory:
    host, allocations = trace.host, trace.columns.allocations
    change = allocations.change_bytes[rows]
    at_start = int(level[0]) - int(change[0])
    peak_bytes = max(int(level.max()), at_start, 0)
    so_far = rows[: level.argmax() + 1 if peak_bytes > at_start else 0]

    # An address whose last event was an allocation is in use.
    addresses = allocations.address[so_far]
    latest = so_far[::-1][np.unique(addresses[::-1], return_index=True)[1]]
    live = latest[(allocations.change_bytes[latest] > 0) & (allocations.address[latest] != 0)]
    sizes = Counter[str]()
    makers = host.called_operator(trace.allocator[live])
    for row, size in zip(makers.tolist(), allocations.change_bytes[live].tolist(), strict=True):
        sizes[host.short_name_of(row) if row >= 0 else OUTSIDE] += size
    reserved_bytes = int(allocations.reserved_bytes[rows].max())
    return Memory(
        device=None if device < 0 else device,
        peak_bytes=peak_bytes,
        reserved_bytes=reserved_bytes if reserved_bytes > 0 else None,
        earlier_bytes=max(0, peak_bytes - sizes.total() if addresses.any() else at_start),
        operators=[Holder(*each) for each in sorted(sizes.items(), key=lambda x: (-x[1], x[0]))],
    )
