"""Runs and traces as the lanes of a timeline, for the Chrome export. Times are nanoseconds."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from stepwatch.analysis.run.loop import CLOCK_SLACK_NS, Floats
from stepwatch.analysis.run.rank_loops import ProcessLoop
from stepwatch.analysis.run.step_timelines import NamedInterval, StepTimelines, span_calls
from stepwatch.analysis.run.trainings import Setup
from stepwatch.analysis.trace.arguments import shapes_text
from stepwatch.analysis.trace.intervals import FOREVER, Intervals
from stepwatch.analysis.trace.memory import memory_levels
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.analysis.trace.tree import Rows
from stepwatch.analysis.views.traces import phase_pieces
from stepwatch.analysis.views.usage import usage_of
from stepwatch.store.reader import StoredProcess
from stepwatch.store.rows import PHASES
from stepwatch.traces.columns import Ints, Ranges

ALWAYS = Intervals.between(-FOREVER, FOREVER)
_FLOAT_PRECISION = 1e-6  # of a row's times


class Slice(NamedTuple):
    """One bar on a timeline."""

    name: str
    start_ns: int
    end_ns: int
    category: str
    details: dict[str, Any] | None = None
    leads_to: int = 0  # a launch, and its work on the device, share this number
    comes_from: int = 0


class Lane(NamedTuple):
    """A row of bars on a timeline, such as a thread or a stream."""

    title: str
    slices: Iterable[Slice]  # each before those inside it


class Gauge(NamedTuple):
    """A value over time, such as memory in use."""

    title: str
    points: Iterable[tuple[int, float]]  # a value holds from its time on


class Group(NamedTuple):
    """The lanes and gauges of one process or device."""

    title: str
    shift_ns: int  # to the common clock
    tracks: Iterable[Lane | Gauge]


def step_intervals(each: ProcessLoop, steps: Ints) -> tuple[Ints, Ints]:
    loop = each.loop
    start = loop.step_start_ns[steps]
    length = loop.step_phase_ns[steps].sum(axis=1, dtype=np.float64).astype(np.int64)
    following = np.append(loop.step_start_ns, FOREVER)[steps + 1]
    is_rounding = np.abs(start + length - following) <= _rounding_ns(length)
    return start, np.where(is_rounding, following, start + length)


def loop_lanes(each: ProcessLoop, steps: Ints, first: int, during: Intervals) -> Iterator[Lane]:
    """The lanes of some steps.

    `steps` are indices in the loop, whose first has the number `first`.
    """
    loop, timelines = each.loop, StepTimelines(each)
    bounds = list(
        zip(steps.tolist(), *(x.tolist() for x in step_intervals(each, steps)), strict=True)
    )

    def phases(in_order: bool) -> Iterator[Slice]:
        for step, _, end_ns in bounds:
            if in_order and not timelines.may_have_order(step):
                continue
            pieces, is_in_order = timelines.phases_of(step)
            for name, start_ns, until_ns in pieces if is_in_order == in_order else ():
                if abs(until_ns - end_ns) <= _rounding_ns(end_ns - start_ns):
                    until_ns = max(start_ns, end_ns)
                yield Slice(name, start_ns, until_ns, "phase")

    def whole_steps() -> Iterator[Slice]:
        for step, start_ns, end_ns in bounds:
            times = zip(PHASES, loop.step_phase_ns[step].tolist(), strict=True)
            details = {f"{name}_ms": round(ns / 1e6, 6) for name, ns in times if ns}
            yield Slice(f"step {first + step}", start_ns, end_ns, "step", details)

    validating = Intervals.of(*loop.validation_ns, bridging_ns=CLOCK_SLACK_NS) & during
    yield Lane("steps", whole_steps())
    yield Lane("phases", phases(in_order=True))
    yield Lane("phases' totals, in their usual order", phases(in_order=False))
    yield Lane("validation", (Slice("validation", *each, "phase") for each in validating.edges()))


def whole_loops(loops: list[ProcessLoop], setups: list[Setup], during: Intervals) -> Lane:
    """A lane of a process's trainings and the set-up between them, or of its time with no steps."""
    pieces = [
        NamedInterval("no steps", each.loop.start_ns, each.loop.end_ns)
        for each in loops
        if not len(each.loop.step_s)
    ]
    numbers = {key: at for at, key in enumerate(dict.fromkeys(each.training for each in loops))}
    if len(numbers) < 2:
        return Lane("script", [Slice(*each, "loop") for each in _overlapping(pieces, during)])
    setups_ns = {id(each.before): round(each.total_s * 1e9) for each in setups}
    pieces = []
    for each in loops:
        start_ns = each.loop.start_ns
        if setup_ns := setups_ns.get(id(each)):
            pieces.append(NamedInterval("set-up", start_ns - setup_ns, start_ns))
        pieces.append(
            NamedInterval(f"training {numbers[each.training]}", start_ns, each.loop.end_ns)
        )
    return Lane("trainings", [Slice(*each, "loop") for each in _overlapping(pieces, during)])


def process_tracks(process: StoredProcess, during: Intervals) -> Iterator[Lane | Gauge]:
    calls = span_calls(process)
    for thread, pieces in sorted(calls.items()):
        title = f"spans, thread {thread}" if len(calls) > 1 else "spans"
        yield Lane(title, [Slice(*each, "span") for each in _overlapping(pieces, during)])
    for series in usage_of(process.resources):
        edges = np.array([process.resources[0].time_ns, *series.time_ns], np.int64)
        kept = np.flatnonzero(during.ns_within(edges[:-1], edges[1:] + 1)).tolist()
        for name, values in series.lines.items():
            points = [
                (int(max(edges[at], during.start[0])), value)
                for at in kept
                if (value := values[at]) is not None
            ]
            yield Gauge(f"{series.title}: {name} ({series.unit})", points)


def trace_groups(trace: TraceData, title: str, shift_ns: int, during: Intervals) -> Iterator[Group]:
    """The host's lanes, and then each device's.

    Work on a device is kept if its launch is. `during` is on the trace's own clock.
    """
    columns, work = trace.columns, trace.work
    host, frames = trace.host.rows, trace.host.frames.rows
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
        phases = [x for x in phase_pieces(trace) if during.holds(np.array(x.start_ns))]
        yield Lane("phases", [Slice(*each, "phase") for each in phases])
        for ranges, kind, numbers in ((host, "thread", [links]), (frames, "Python on thread", [])):
            inside = np.flatnonzero(during.holds(ranges.start_ns))
            for thread in np.unique(ranges.thread[inside]).tolist():
                rows = inside[ranges.thread[inside] == thread]
                yield Lane(f"{kind} {columns.threads[thread][1]}", slices(ranges, rows, *numbers))
        for place, time_ns, level in memory_levels(trace):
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
    for index, mask in trace.devices.items():
        yield Group(f"{title}, device {index}", shift_ns, streams(np.flatnonzero(mask & is_kept)))


def _rounding_ns(length_ns: int | Ints) -> float | Floats:
    """How far the end of something this long can be off, as a row stores it."""
    return CLOCK_SLACK_NS + _FLOAT_PRECISION * length_ns


def _overlapping(pieces: list[NamedInterval], during: Intervals) -> list[NamedInterval]:
    start, end = (np.array([each[side] for each in pieces], np.int64) for side in (1, 2))
    overlaps = during.ns_within(start, np.maximum(end, start + 1)) > 0
    return [each for each, is_kept in zip(pieces, overlaps.tolist(), strict=True) if is_kept]
