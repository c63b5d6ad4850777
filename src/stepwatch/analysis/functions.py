"""The hottest functions in each phase, and in loader workers."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from stepwatch.analysis.loop import Mask
from stepwatch.analysis.report import HotFunction, WorkerFunction
from stepwatch.analysis.samples import Samples
from stepwatch.analysis.stacks import Frame, Stack
from stepwatch.analysis.subject import Subject
from stepwatch.analysis.workers import Workers
from stepwatch.store.records import Function
from stepwatch.store.rows import PHASES
from stepwatch.store.samples import State

_MIN_SAMPLES = 20


@dataclass
class _Tally:
    line_s: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    blocked_s: float = 0.0
    known_s: float = 0.0

    @property
    def total_s(self) -> float:
        return sum(self.line_s.values())

    @property
    def line(self) -> int:
        return Counter(self.line_s).most_common(1)[0][0]

    @property
    def blocked_share(self) -> float | None:
        return min(1.0, self.blocked_s / self.known_s) if self.known_s else None


def hottest_functions(subjects: list[Subject], rank_count: int) -> list[HotFunction]:
    if sum(len(each.samples) for each in subjects) < _MIN_SAMPLES:
        return []
    tallies: defaultdict[int, defaultdict[Function, _Tally]] = defaultdict(_tallies)
    for each in subjects:
        for phase in np.unique(each.samples.phase).tolist():
            _add(tallies[phase], each.samples, each.samples.phase == phase)
    wall_s = sum(each.loop.wall_s for each in subjects)
    functions = [
        HotFunction(
            phase=PHASES[phase],
            function=function.name,
            file=function.file,
            line=tally.line,
            total_s=tally.total_s / rank_count,
            share=tally.total_s / wall_s,
            blocked_share=tally.blocked_share,
        )
        for phase, by_function in tallies.items()
        for function, tally in by_function.items()
    ]
    return sorted(functions, key=lambda each: -each.total_s)


def hottest_in_workers(groups: list[Workers]) -> list[WorkerFunction]:
    tallies = _tallies()
    for workers in groups:
        _add(tallies, workers.samples, workers.fetching | workers.starting)
    total_s = sum(tally.total_s for tally in tallies.values())
    functions = [
        WorkerFunction(function.name, function.file, x.line, x.total_s / total_s, x.blocked_share)
        for function, x in tallies.items()
    ]
    return sorted(functions, key=lambda each: -each.share)


def _tallies() -> defaultdict[Function, _Tally]:
    return defaultdict(_Tally)


def _add(tallies: defaultdict[Function, _Tally], samples: Samples, mask: Mask) -> None:
    def totals(within: Mask) -> Iterator[tuple[_Tally, int, float]]:
        for frame, seconds in samples.seconds_by(holder, mask & within).items():
            yield tallies[frame.function], frame.line, seconds

    for tally, line, seconds in totals(mask):
        tally.line_s[line] += seconds
    for tally, _, seconds in totals(samples.in_state(State.BLOCKED)):
        tally.blocked_s += seconds
    for tally, _, seconds in totals(samples.in_state(State.BLOCKED | State.RUNNING)):
        tally.known_s += seconds


def holder(stack: Stack) -> Frame | None:
    """Within a fetch or a trainer, the line that called it would say nothing."""
    return (stack.in_fetch or stack.under_trainer).innermost
