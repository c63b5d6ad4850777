"""Where in a step each of the user's spans lies, which needs no stack samples.

A span's total is exact, but covers every thread and all of the process's life. The steps that
were kept in order, with their calls of spans, say how much of it is in each phase of the loop.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwatch.analysis.run.loop import Floats, Mask, ratio
from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.analysis.run.samples import MAX_SPANS, Indices, Samples
from stepwatch.analysis.run.step_timelines import NamedInterval, span_calls
from stepwatch.store.records import Excerpt
from stepwatch.store.rows import END_OF_TIME_NS, FORWARD, PHASES, SLICE, VALIDATION, unpack_rows

Edges = NDArray[np.int64]  # a row for each call, with its start and its end

_UNEVEN = 1.25  # how much more of a phase a span may have in all steps than in those kept


class PlacedSpan(NamedTuple):
    """One of the user's spans, with its time in each phase of the loop."""

    name: str
    phase_s: Floats  # with the spans inside it
    inside: frozenset[str]  # those spans, and itself

    @property
    def total_s(self) -> float:
        return float(self.phase_s.sum())

    def holds(self, samples: Samples) -> Mask:
        numbers = [at for at, name in enumerate(samples.span_names) if name in self.inside]
        return np.isin(samples.span, numbers)


def place_spans(data: LoopData, least_s: float) -> list[PlacedSpan]:
    """The spans that take `least_s` of the loop or more, the smallest first."""
    process, loop = data.process, data.loop
    # A trainer's spans are its hooks, and on a device a span holds the waiting for it.
    if process.trainer or data.device:
        return []
    totals_s = {name: each.total_ns / 1e9 for name, each in process.spans.items()}
    names = sorted((x for x in totals_s if totals_s[x] >= least_s), key=lambda x: -totals_s[x])
    if not names:
        return []
    calls: defaultdict[str, list[NamedInterval]] = defaultdict(list)
    for thread, pieces in span_calls(process).items():
        for piece in pieces:
            is_in_loop = loop.start_ns < piece.end_ns and piece.start_ns < loop.end_ns
            if thread == data.thread and is_in_loop:
                calls[piece.name].append(piece)
            elif piece.name in totals_s:
                totals_s[piece.name] -= (piece.end_ns - piece.start_ns) / 1e9
    steps = [
        _OrderedStep.of(each, loop.eval_is_forward)
        for each in process.excerpts
        if each.thread == data.thread and loop.start_ns <= each.start_ns < loop.end_ns
    ]
    edges = {name: np.array([x[1:] for x in pieces], np.int64) for name, pieces in calls.items()}
    placed = []
    for name in (each for each in names[:MAX_SPANS] if each in edges):
        covered = [shares for step in steps if (shares := step.covered_by(edges[name])).any()]
        if covered:
            likely_s = np.median(covered, axis=0) * loop.phase_s
            scale = min(_UNEVEN, totals_s[name] / max(likely_s.sum(), 1e-12))
            inside = frozenset(x for x in edges if _lie_within(edges[x], edges[name]))
            placed.append(PlacedSpan(name, np.minimum(likely_s * scale, loop.phase_s), inside))
    return sorted(
        (x for x in placed if x.total_s >= least_s), key=lambda x: (x.total_s, len(x.inside))
    )


class _OrderedStep(NamedTuple):
    """A step that was kept with its phases in the order that they came."""

    start_ns: int
    phase: Indices
    ends_ns: Floats  # of each slice, from the step's start

    @classmethod
    def of(cls, excerpt: Excerpt, eval_is_forward: bool) -> "_OrderedStep":
        stored = unpack_rows(SLICE, excerpt.packed)
        slices = [x for x in stored if x[0] < len(PHASES) and 0 < x[1] < END_OF_TIME_NS]
        phase = np.array([phase for phase, _ in slices], np.intp)
        phase[(phase == VALIDATION) & eval_is_forward] = FORWARD
        return cls(excerpt.start_ns, phase, np.cumsum([0.0, *(ns for _, ns in slices)]))

    def covered_by(self, calls: Edges) -> Floats:
        """The share of each of the step's phases that lies in these calls."""
        start, end = (calls - self.start_ns).T
        near = (end > 0) & (start < self.ends_ns[-1])
        so_far_ns = np.clip(self.ends_ns[:, None], start[near], end[near]).sum(axis=1)
        covered_ns, phase_ns = (
            np.bincount(self.phase, np.diff(each), len(PHASES)).astype(np.float64)
            for each in (so_far_ns, self.ends_ns)
        )
        return ratio(covered_ns, phase_ns)


def _lie_within(inner: Edges, outer: Edges) -> bool:
    """Whether most of the inner calls lie within an outer one."""
    at = np.searchsorted(outer[:, 0], inner[:, 0], side="right") - 1
    return bool(((at >= 0) & (inner[:, 1] <= outer[at, 1])).mean() > 0.5)
