"""Runs and traces as lanes of slices on one clock. Times are nanoseconds."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from stepwatch.analysis.run.loop import CLOCK_SLACK_NS
from stepwatch.analysis.run.rank_loops import ProcessLoop
from stepwatch.analysis.run.step_timelines import Piece, StepTimelines, span_calls
from stepwatch.analysis.trace.intervals import FOREVER, Intervals
from stepwatch.analysis.views.usage import usage_of
from stepwatch.store.reader import StoredProcess
from stepwatch.store.rows import PHASES
from stepwatch.traces.columns import Ints

ALWAYS = Intervals.between(-FOREVER, FOREVER)
_FLOAT_PRECISION = 1e-6  # of a row's times


class Slice(NamedTuple):
    name: str
    start_ns: int
    end_ns: int
    category: str
    details: dict[str, Any] | None = None
    leads_to: int = 0  # a launch, and its work on the device, share this number
    comes_from: int = 0


class Lane(NamedTuple):
    title: str
    slices: Iterable[Slice]  # each before those inside it


class Gauge(NamedTuple):
    title: str
    points: Iterable[tuple[int, float]]  # a value holds from its time on


class Group(NamedTuple):
    """A process, or a device."""

    title: str
    shift_ns: int  # to the common clock
    tracks: Iterable[Lane | Gauge]


def step_intervals(each: ProcessLoop, steps: Ints) -> tuple[Ints, Ints]:
    loop = each.loop
    start = loop.step_start_ns[steps]
    length = loop.step_phase_ns[steps].sum(axis=1, dtype=np.float64).astype(np.int64)
    following = np.append(loop.step_start_ns, FOREVER)[steps + 1]
    is_rounding = np.abs(start + length - following) <= CLOCK_SLACK_NS + _FLOAT_PRECISION * length
    return start, np.where(is_rounding, following, start + length)


def loop_lanes(each: ProcessLoop, steps: Ints, first: int, during: Intervals) -> Iterator[Lane]:
    """`steps` are indices in the loop, whose own first step has the number `first`."""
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
                if abs(until_ns - end_ns) <= CLOCK_SLACK_NS + _FLOAT_PRECISION * (
                    end_ns - start_ns
                ):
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


def _overlapping(pieces: list[Piece], during: Intervals) -> list[Piece]:
    start, end = (np.array([each[side] for each in pieces], np.int64) for side in (1, 2))
    overlaps = during.ns_within(start, np.maximum(end, start + 1)) > 0
    return [each for each, is_kept in zip(pieces, overlaps.tolist(), strict=True) if is_kept]
