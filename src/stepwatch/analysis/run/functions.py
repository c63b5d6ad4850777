"""The hottest functions and lines in each phase, and in loader workers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from stepwatch.analysis.run.calls import TimedStacks, calls_in, seconds_of
from stepwatch.analysis.run.loop import Mask
from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.run.trainings import Setup
from stepwatch.analysis.run.workers import Workers
from stepwatch.analysis.schema.parts import HotFunction, HotLine, WorkerFunction, WorkerLine
from stepwatch.analysis.stacks import Frame, Stack
from stepwatch.store.records import Function
from stepwatch.store.rows import PHASES
from stepwatch.store.samples import State

MIN_RANKED_SAMPLES = 20  # with fewer, the order of functions is mostly chance


@dataclass
class _FunctionTimes:
    """One function's samples by line, and how much of its time it was blocked."""

    lines: defaultdict[int, TimedStacks] = field(default_factory=lambda: defaultdict(list))
    blocked_s: float = 0.0
    known_s: float = 0.0

    @property
    def stacks(self) -> TimedStacks:
        return [each for timed in self.lines.values() for each in timed]

    @property
    def total_s(self) -> float:
        return sum(map(seconds_of, self.lines.values()))

    @property
    def line(self) -> int:
        return max(self.lines, key=lambda line: seconds_of(self.lines[line]))

    @property
    def blocked_share(self) -> float | None:
        return min(1.0, self.blocked_s / self.known_s) if self.known_s else None


_ByFunction = defaultdict[Function, _FunctionTimes]


def hottest(
    loops: list[LoopData], rank_count: int, setups: Sequence[Setup] = ()
) -> tuple[list[HotFunction], list[HotLine]]:
    sampled = [*(each.samples for each in loops), *(each.samples for each in setups)]
    if sum(map(len, sampled)) < MIN_RANKED_SAMPLES:
        return [], []
    tallies = defaultdict[str, _ByFunction](lambda: defaultdict(_FunctionTimes))
    for samples in sampled:
        for phase in np.unique(samples.phase).tolist():
            _add(tallies[PHASES[phase]], samples, samples.phase == phase)
    wall_s = sum(each.loop.wall_s for each in loops) + sum(each.total_s for each in setups)
    functions, lines = [], []
    for name, by_function in tallies.items():
        for function, tally in by_function.items():
            place = name, function.name, function.file
            figures = tally.total_s / rank_count, tally.total_s / wall_s, tally.blocked_share
            functions.append(HotFunction(*place, tally.line, *figures, *_main_call(tally.stacks)))
            for line, timed in tally.lines.items():
                total_s, share = seconds_of(timed) / rank_count, seconds_of(timed) / wall_s
                lines.append(HotLine(*place, line, total_s, share, *_main_call(timed)))
    return sorted(functions, key=lambda x: -x.total_s), sorted(lines, key=lambda x: -x.total_s)


def hottest_in_workers(groups: list[Workers]) -> tuple[list[WorkerFunction], list[WorkerLine]]:
    tallies: _ByFunction = defaultdict(_FunctionTimes)
    for workers in groups:
        _add(tallies, workers.samples, workers.fetching | workers.starting)
    total_s = sum(tally.total_s for tally in tallies.values())
    functions = [
        WorkerFunction(
            key.name, key.file, x.line, x.total_s / total_s, x.blocked_share, *_main_call(x.stacks)
        )
        for key, x in tallies.items()
    ]
    lines = [
        WorkerLine(key.name, key.file, line, seconds_of(timed) / total_s, *_main_call(timed))
        for key, tally in tallies.items()
        for line, timed in tally.lines.items()
    ]
    return sorted(functions, key=lambda x: -x.share), sorted(lines, key=lambda x: -x.share)


def holder(stack: Stack) -> Frame | None:
    """The frame that a sample's time is booked to."""
    return _below_entry(stack).innermost


def _below_entry(stack: Stack) -> Stack:
    """The stack from a fetch or a trainer on, since the line that called it would say nothing."""
    return stack.in_fetch or stack.under_trainer


def _add(tallies: _ByFunction, samples: Samples, mask: Mask) -> None:
    def totals(within: Mask) -> Iterator[tuple[_FunctionTimes, int, Stack, float]]:
        for stack, seconds in samples.seconds_by(_below_entry, mask & within).items():
            if frame := stack.innermost:
                yield tallies[frame.function], frame.line, stack, seconds

    for tally, line, stack, seconds in totals(mask):
        tally.lines[line].append((stack, seconds))
    for tally, *_, seconds in totals(samples.in_state(State.BLOCKED)):
        tally.blocked_s += seconds
    for tally, *_, seconds in totals(samples.in_state(State.BLOCKED | State.RUNNING)):
        tally.known_s += seconds


def _main_call(timed: TimedStacks) -> tuple[str | None, float | None, str | None]:
    """The call in which these stacks spend most, its share of their time, and its inner call."""
    for call in calls_in(timed)[:1]:
        return call.name, min(1.0, call.total_s / seconds_of(timed)), call.inner
    return None, None, None
