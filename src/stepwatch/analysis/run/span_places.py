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
from stepwatch.analysis.run.samples import Indices, Samples
from stepwatch.analysis.run.step_timelines import Piece, span_calls
from stepwatch.store.records import Excerpt
from stepwatch.store.rows import FORWARD, PHASES, SLICE, VALIDATION

Edges = NDArray[np.int64]  # a row for each call, with its start and its end

_MAX_SPANS = 64
_UNEVEN = 1.25  # how much more of a phase a span may have in all steps than in those kept


class PlacedSpan(NamedTuple):
    name: str
    phase_s: Floats  # with the spans inside it
    inside: frozenset[str]  # those spans, and itself

    @property
    def total_s(self) -> float:
        return float(self.phase_s.sum())

    def holds(self, samples: Samples) -> Mask:
        numbers = [at for at, name in enumerate(samples.span_names) if name in self.inside]
        return np.isin(samples.span, numbers)


def place_spans(subject: LoopData, least_s: float) -> list[PlacedSpan]:
    """Those that take `least_s` of the loop or more, the smallest first."""
    process, loop = subject.process, subject.loop
    # A trainer's spans are its hooks, and on a device a span holds the waiting for it.
    if process.trainer or subject.device:
        return []
    totals_s = {name: each.total_ns / 1e9 for name, each in process.spans.items()}
    names = sorted((x for x in totals_s if totals_s[x] >= least_s), key=lambda x: -totals_s[x])
    if not names:
        return []
    by_thread = span_calls(process)
    calls: defaultdict[str, list[Piece]] = defaultdict(list)
    for thread, pieces in by_thread.items():
        for piece in pieces:
            if (
                thread == subject.thread
                and loop.start_ns < piece.end_ns
                and piece.start_ns < loop.end_ns
            ):
                calls[piece.name].append(piece)
            elif piece.name in totals_s:
                totals_s[piece.name] -= (piece.end_ns - piece.start_ns) / 1e9
    steps = [
        _Step.of(each, loop.eval_is_forward)
        for each in process.excerpts
        if each.thread == subject.thread and loop.start_ns <= each.start_ns < loop.end_ns
    ]
    edges = {name: np.array([x[1:] for x in pieces], np.int64) for name, pieces in calls.items()}
    placed = []
    for name in (each for each in names[:_MAX_SPANS] if each in edges):
        covered = [shares for step in steps if (shares := step.covered_by(edges[name])).any()]
        if covered:
            likely_s = np.median(covered, axis=0) * loop.phase_s
            scale = min(_UNEVEN, totals_s[name] / max(likely_s.sum(), 1e-12))
            inside = frozenset(x for x in edges if _lie_within(edges[x], edges[name]))
            placed.append(PlacedSpan(name, np.minimum(likely_s * scale, loop.phase_s), inside))
    return sorted(
        (x for x in placed if x.total_s >= least_s), key=lambda x: (x.total_s, len(x.inside))
    )


class _Step(NamedTuple):
    start_ns: int
    phase: Indices
    ends_ns: Floats  # of each slice, from the step's start

    @classmethod
    def of(cls, excerpt: Excerpt, eval_is_forward: bool) -> "_Step":
        whole = excerpt.packed[: len(excerpt.packed) // SLICE.size * SLICE.size]
        slices = [x for x in SLICE.iter_unpack(whole) if x[0] < len(PHASES) and 0 < x[1] < 2**62]
        phase = np.array([phase for phase, _ in slices], np.intp)
        phase[(phase == VALIDATION) & eval_is_forward] = FORWARD
        return cls(excerpt.start_ns, phase, np.cumsum([0.0, *(ns for _, ns in slices)]))

    def covered_by(self, calls: Edges) -> Floats:
        """The share of each phase."""
        start, end = (calls - self.start_ns).T
        near = (end > 0) & (start < self.ends_ns[-1])
        so_far_ns = np.clip(self.ends_ns[:, None], start[near], end[near]).sum(axis=1)
        covered_ns, phase_ns = (
            np.bincount(self.phase, np.diff(each), len(PHASES)).astype(np.float64)
            for each in (so_far_ns, self.ends_ns)
        )
        return ratio(covered_ns, phase_ns)


def _lie_within(inner: Edges, outer: Edges) -> bool:
    """Whether most of those calls do."""
    at = np.searchsorted(outer[:, 0], inner[:, 0], side="right") - 1
    return bool(((at >= 0) & (inner[:, 1] <= outer[at, 1])).mean() > 0.5)
