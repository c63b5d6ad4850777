"""The charts of a page on traces."""

import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.reports.one_trace import reduce_trace
from stepwatch.analysis.run.step_timelines import MAX_IN_LANES, NamedInterval, lanes_of, since
from stepwatch.analysis.schema.trace import TraceReport, TraceSummary
from stepwatch.analysis.trace.intervals import Intervals
from stepwatch.analysis.trace.job import ReducedTrace
from stepwatch.analysis.trace.memory import memory_levels
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.analysis.views.stacks import Stacks, added, flame_of
from stepwatch.analysis.views.steps import MAX_TRACKS, heat_of, steps_view
from stepwatch.analysis.views.trace_stacks import operators_by_phase
from stepwatch.analysis.views.view import (
    Chart,
    FlameChoice,
    Heat,
    StepDetail,
    StepsChart,
    Track,
    View,
)
from stepwatch.store.rows import PHASES, SYNC
from stepwatch.traces.columns import Ints

_MAX_NODES = 5000  # in a flame graph, which bounds the page's size
_POINTS = 120  # in a chart over time, so that each is a few pixels wide
_VISIBLE = 0.001  # of a step, under which a bar or a gap is about a pixel wide or less


class TraceDetail(NamedTuple):
    """What the page draws for one trace, small enough to keep once the trace is freed."""

    file: str
    steps: StepsChart | None
    charts: list[Chart]
    work_and_wait_s: dict[int, tuple[float, float]]  # by step
    on_host: Stacks
    on_device: Stacks


def with_detail(trace: TraceData, by: str) -> tuple[ReducedTrace, TraceDetail]:
    return reduce_trace(trace, by), detail_of(trace)


def detail_of(trace: TraceData) -> TraceDetail:
    return TraceDetail(
        file=trace.columns.file,
        steps=_steps(trace),
        charts=list(_charts(trace)),
        work_and_wait_s=_work_and_wait(trace),
        on_host=operators_by_phase(trace, on_device=False),
        on_device=operators_by_phase(trace, on_device=True),
    )


def view_of(report: TraceReport, details: list[TraceDetail]) -> View:
    named = next((each.rank for each in report.findings if each.rank is not None), -1)
    by_file = {each.file: each for each in details}
    first = sorted(report.traces, key=lambda each: each.rank != named)[:MAX_TRACKS]
    summed = " Added up over the traces." * (len(details) > 1)
    on_device, on_host = [x.on_device for x in details], [x.on_host for x in details]
    choices = (
        ("On the device", "Kernels' time, under what launched them.", on_device),
        ("On the host", "Operators' time, on all threads.", on_host),
    )
    return View(
        tracks=[
            Track(_title(each), detail.steps, detail.charts)
            for each in first
            if (detail := by_file.get(each.file))
        ],
        flames=[
            FlameChoice(title, about + summed, flame_of(added(parts), title.lower(), _MAX_NODES))
            for title, about, parts in choices
            if any(parts)
        ],
        heat=_heat(report, by_file),
    )


def _title(trace: TraceSummary) -> str:
    name = os.path.basename(trace.file)
    return name if trace.rank is None else f"Rank {trace.rank}: {name}"


def phase_pieces(trace: TraceData) -> list[NamedInterval]:
    pieces = (
        NamedInterval(name, *edges)
        for name, during in zip(PHASES, trace.timeline.phases, strict=True)
        for edges in during.edges()
    )
    return sorted(pieces, key=lambda each: each.start_ns)


def _steps(trace: TraceData) -> StepsChart | None:
    timeline, host = trace.timeline, trace.host
    start, end = timeline.step_start, timeline.step_end
    if not len(start):
        return None
    phases, own = phase_pieces(trace), timeline.own_rows(r"(?!ProfilerStep#)")
    own = np.union1d(own, np.flatnonzero(host.node[:-1] >= 0))  # with autograd's threads
    own_start, own_end = host.rows.start_ns[own], host.rows.end_ns[own]

    def detail(step: int) -> StepDetail:
        start_ns, end_ns = int(start[step]), int(end[step])
        inside = np.flatnonzero((own_start >= start_ns) & (own_start < end_ns))
        longest = inside[np.argsort(own_start[inside] - own_end[inside])[:MAX_IN_LANES]].tolist()
        calls = [
            NamedInterval(host.short_name_of(own[x]), int(own_start[x]), int(own_end[x]))
            for x in longest
            if own_end[x] - own_start[x] >= _VISIBLE * (end_ns - start_ns)
        ]
        first, *_ = *lanes_of(phases, start_ns, end_ns), list[NamedInterval]()
        lanes = [*_on_the_device(trace, start_ns, end_ns), *lanes_of(calls, start_ns, end_ns)]
        return StepDetail(
            index=step,
            total_s=(end_ns - start_ns) / 1e9,
            in_order=True,
            phases=since(first, start_ns),
            lanes=[since(x, start_ns) for x in lanes],
            samples=0,
            flame=None,
        )

    phase_s = timeline.step_phase_s().astype(np.float32)
    return steps_view(phase_s, {}, detail, 1 / MAX_TRACKS, timeline.step_numbers)


def _on_the_device(trace: TraceData, start_ns: int, end_ns: int) -> Iterator[list[NamedInterval]]:
    """Lanes for the device's computing and communicating, with gaps too brief to see closed."""
    work, step = trace.work, Intervals.between(start_ns, end_ns)
    inside = (work.end > start_ns) & (work.start < end_ns)
    brief_ns = int(_VISIBLE * (end_ns - start_ns))
    for name, mask in (("computes", work.is_compute), ("communicates", work.is_communication)):
        busy = Intervals.of(work.start[mask & inside], work.end[mask & inside], brief_ns) & step
        if busy:
            yield [NamedInterval(f"the device {name}", *each) for each in busy.edges()]


def _charts(trace: TraceData) -> Iterator[Chart]:
    window, work = trace.window | trace.timeline.loop, trace.work
    if not window:
        return
    length_ns = int(window.end[-1] - window.start[0])
    edges: Ints = window.start[0] + np.linspace(0, length_ns, _POINTS + 1).astype(np.int64)
    time_s = ((edges[1:] - edges[0]) / 1e9).tolist()
    kinds = {"computing": work.is_compute, "communicating": work.is_communication}
    shares = {
        name: sum(
            work.during(mask & own).ns_within(edges[:-1], edges[1:])
            for own in trace.devices.values()
        )
        / np.maximum(1, np.diff(edges) * len(trace.devices))
        for name, mask in (kinds | {"copying": ~work.is_kernel}).items()
        if mask.any()
    }
    if shares:
        yield Chart("Device", "share", time_s, {x: shares[x].round(3).tolist() for x in shares})
    memory = {name: _peaks(times, level, edges) for name, times, level in memory_levels(trace)}
    if memory:
        yield Chart("Memory allocated", "bytes", time_s, memory)


def _peaks(time_ns: Ints, level: Ints, edges: Ints) -> list[float | None]:
    """The highest level in each interval. It is unknown before the first change."""
    latest = np.searchsorted(time_ns, edges, "right").tolist()
    return [
        float(level[max(0, first - 1) : stop].max()) if stop else None
        for first, stop in itertools.pairwise(latest)
    ]


def _work_and_wait(trace: TraceData) -> dict[int, tuple[float, float]]:
    """Each step's work and waiting. On a device, waiting is communication that holds it up."""
    timeline = trace.timeline
    start, end = timeline.step_start, timeline.step_end
    waits = list(trace.holding_up.values()) or [timeline.phases[SYNC]]
    wait_s = np.mean([each.ns_within(start, end) for each in waits], axis=0) / 1e9
    pairs = zip(((end - start) / 1e9 - wait_s).tolist(), wait_s.tolist(), strict=True)
    return dict(zip(timeline.step_numbers, pairs, strict=True))


def _heat(report: TraceReport, by_file: dict[str, TraceDetail]) -> Heat | None:
    ranks: dict[int, dict[int, tuple[float, float]]] = {}
    for trace in report.traces:
        if trace.rank is not None and trace.file in by_file:
            ranks.setdefault(trace.rank, {}).update(by_file[trace.file].work_and_wait_s)
    numbers = sorted(set.intersection(*map(set, ranks.values()))) if len(ranks) > 1 else []
    if not numbers:
        return None
    work_s, wait_s = np.array([[x[at] for at in numbers] for x in ranks.values()], np.float32).T
    return heat_of(list(ranks), [""] * len(ranks), np.array(numbers), work_s.T, wait_s.T)
