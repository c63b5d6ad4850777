"""A trace as lanes: its threads, and each device's streams."""

from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.trace.arguments import shapes_text
from stepwatch.analysis.trace.intervals import Intervals
from stepwatch.analysis.trace.memory import memory_levels
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.analysis.trace.tree import Rows
from stepwatch.analysis.views.lanes import Gauge, Group, Lane, Slice
from stepwatch.analysis.views.traces import phase_pieces
from stepwatch.traces.columns import Ints, Ranges


def trace_groups(
    subject: TraceData, title: str, shift_ns: int, during: Intervals
) -> Iterator[Group]:
    """Work on a device is kept if its launch is. `during` is on the trace's own clock."""
    columns, work = subject.columns, subject.work
    host, frames = subject.host.rows, subject.host.frames.rows
    is_kept = during.holds(work.asked_ns)
    links = np.zeros(len(host.label) + 1, np.int64)
    links[work.launch[is_kept]] = work.launch[is_kept] + 1
    shapes = [{"shapes": text} if (text := shapes_text(x)) else None for x in columns.details]

    def slices(ranges: Ranges, rows: Rows, *numbers: Ints) -> Iterator[Slice]:
        rows = rows[np.lexsort((-ranges.end_ns[rows], ranges.start_ns[rows]))]
        details = getattr(ranges, "detail", np.zeros_like(ranges.label))
        own = (ranges.label, ranges.start_ns, ranges.end_ns, details, *numbers)
        for label, start_ns, end_ns, detail, *linked in zip(
            *(x[rows].tolist() for x in own), strict=True
        ):
            _, name, category = columns.labels[label]
            yield Slice(
                name, start_ns, end_ns, category, shapes[detail] if shapes else None, *linked
            )

    def on_the_host() -> Iterator[Lane | Gauge]:
        phases = [x for x in phase_pieces(subject) if during.holds(np.array(x.start_ns))]
        yield Lane("phases", [Slice(*each, "phase") for each in phases])
        for ranges, kind, numbers in ((host, "thread", [links]), (frames, "Python on thread", [])):
            inside = np.flatnonzero(during.holds(ranges.start_ns))
            for thread in np.unique(ranges.thread[inside]).tolist():
                rows = inside[ranges.thread[inside] == thread]
                yield Lane(f"{kind} {columns.threads[thread][1]}", slices(ranges, rows, *numbers))
        for place, time_ns, level in memory_levels(subject):
            kept = during.holds(time_ns)
            points = zip(time_ns[kept].tolist(), level[kept].tolist(), strict=True)
            yield Gauge(f"Allocated on {place} (bytes)", points)

    def streams(rows: Rows) -> Iterator[Lane]:
        launches = (work.launch + 1).astype(np.int64)
        for thread in np.unique(work.rows.thread[rows]).tolist():
            name = f"stream {columns.threads[thread][1].removeprefix('stream ')}"
            own = rows[work.rows.thread[rows] == thread]
            yield Lane(name, slices(work.rows, own, np.zeros_like(launches), launches))

    yield Group(title, shift_ns, on_the_host())
    for index, mask in subject.devices.items():
        yield Group(f"{title}, device {index}", shift_ns, streams(np.flatnonzero(mask & is_kept)))
