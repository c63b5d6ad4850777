"""Chooses the loops that a report is about, and groups them by rank."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.run.loop import CLOCK_SLACK_NS, Loop, has
from stepwatch.store.reader import StoredProcess, ThreadRows
from stepwatch.store.records import WindowRecord
from stepwatch.store.rows import END_OF_TIME_NS, RowFlag


class ProcessLoop(NamedTuple):
    """A loop, with the process and the thread that ran it."""

    process: StoredProcess
    thread: ThreadRows
    loop: Loop

    @property
    def thread_number(self) -> int:
        return next(key for key, rows in self.process.threads.items() if rows is self.thread)

    @property
    def training(self) -> tuple[object, ...]:
        """The same for all loops that train one model, on any rank and in any attempt."""
        return tuple(each.number for each in self.loop.models[:1])

    @property
    def started_at(self) -> float:
        return self.process.info.started_at + self.startup_s

    @property
    def startup_s(self) -> float:
        return max(0.0, (self.loop.start_ns - self.process.info.started_ns) / 1e9)


Rank = list[ProcessLoop]  # loops that ran one after another


@dataclass(frozen=True)
class RankLoops:
    """Each rank's training loops, and the other loops that the report leaves out."""

    ranks: list[Rank]
    left_out: list[ProcessLoop]

    @property
    def loops(self) -> list[ProcessLoop]:
        return [each for rank in self.ranks for each in rank]

    @property
    def trainers(self) -> list[StoredProcess]:
        """The processes that ran the loops, each once."""
        return list({id(each.process): each.process for each in self.loops}.values())

    def undisturbed(self) -> "RankLoops":
        """Each rank's training loops, without the steps that a window slowed."""
        ranks = [
            [each._replace(loop=_without_windows(each.loop, each.process.windows)) for each in rank]
            for rank in self.ranks
        ]
        return RankLoops(ranks, self.left_out)


def group_by_rank(found: list[ProcessLoop]) -> RankLoops:
    best = max(map(_precedence, found), default=None)
    chosen = [each for each in found if _precedence(each) == best]
    left_out = [each for each in found if _precedence(each) != best]

    by_number: dict[int, list[Rank]] = {}
    for each in sorted(chosen, key=lambda each: each.started_at):
        same_number = by_number.setdefault(each.process.info.rank, [])
        free = next((rank for rank in same_number if _has_ended(rank[-1], each)), None)
        if free:
            free.append(each)
        else:  # it ran alongside, without a process group to give it a rank
            same_number.append([each])
    return RankLoops([rank for number in sorted(by_number) for rank in by_number[number]], left_out)


def _precedence(each: ProcessLoop) -> tuple[bool, bool, bool]:
    """Sorts the training loop above a thread that only prefetches or a process that evaluates."""
    loop = each.loop
    has_steps = len(loop.step_s) > 0
    return loop.trains and has_steps, loop.is_marked, has_steps


def _has_ended(earlier: ProcessLoop, later: ProcessLoop) -> bool:
    if earlier.process.info.id == later.process.info.id:  # and so on one clock
        return earlier.loop.end_ns <= later.loop.start_ns + CLOCK_SLACK_NS
    is_restart = earlier.process.info.attempt != later.process.info.attempt
    return is_restart or earlier.started_at + earlier.loop.wall_s <= later.started_at


def _without_windows(loop: Loop, windows: list[WindowRecord]) -> Loop:
    slowed = {x.since_ns: x.until_ns or END_OF_TIME_NS for x in windows if x.since_ns is not None}
    if not slowed or not len(loop.step_s):
        return loop
    since, until = np.array(sorted(slowed.items()), np.int64).T
    start = loop.step_start_ns
    end = start + loop.step_phase_ns.sum(axis=1, dtype=np.float64).astype(np.int64)
    kept = np.searchsorted(since, end - CLOCK_SLACK_NS) <= np.searchsorted(
        np.maximum.accumulate(until), start + CLOCK_SLACK_NS
    )
    dropped_s = loop.step_phase_ns[~kept].sum(axis=0, dtype=np.float64) / 1e9
    return replace(
        loop,
        phase_s=np.maximum(0, loop.phase_s - dropped_s),
        step_s=loop.step_s[kept],
        step_start_ns=start[kept],
        step_phase_ns=loop.step_phase_ns[kept],
        step_flags=loop.step_flags[kept],
        step_samples=loop.step_samples[kept],
        step_compiled=loop.step_compiled[kept],
        updates=int(has(loop.step_flags[kept], RowFlag.UPDATED).sum()),
        left_out_ns=(start[~kept], end[~kept]),
    )
