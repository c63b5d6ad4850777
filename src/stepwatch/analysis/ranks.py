"""Decides which loops the report is about, and which of them are one rank's."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from stepwatch.analysis.loop import CLOCK_SLACK_NS, Loop, find_loop
from stepwatch.analysis.undisturbed import without_windows
from stepwatch.store.reader import StoredProcess, ThreadRows


class ProcessLoop(NamedTuple):
    process: StoredProcess
    thread: ThreadRows
    loop: Loop

    @property
    def thread_number(self) -> int:
        return next(key for key, rows in self.process.threads.items() if rows is self.thread)

    @property
    def started_at(self) -> float:
        return self.process.info.started_at + self.startup_s

    @property
    def startup_s(self) -> float:
        return max(0.0, (self.loop.start_ns - self.process.info.started_ns) / 1e9)


Rank = list[ProcessLoop]  # loops that ran one after another


@dataclass(frozen=True)
class Ranks:
    ranks: list[Rank]
    left_out: list[ProcessLoop]

    @property
    def loops(self) -> list[ProcessLoop]:
        return [each for rank in self.ranks for each in rank]

    @property
    def trainers(self) -> list[StoredProcess]:
        return list({id(each.process): each.process for each in self.loops}.values())

    def undisturbed(self) -> "Ranks":
        """Without the steps that windows slowed."""
        ranks = [
            [each._replace(loop=without_windows(each.loop, each.process.windows)) for each in rank]
            for rank in self.ranks
        ]
        return Ranks(ranks, self.left_out)


def find_ranks(processes: list[StoredProcess]) -> Ranks:
    found = [
        ProcessLoop(process, thread, replace(loop, earlier_steps=thread.earlier_steps))
        for process in processes
        for thread in process.threads.values()
        if (loop := _loop_of(process, thread))
    ]
    best = max(map(_standing, found), default=None)
    chosen = [each for each in found if _standing(each) == best]
    left_out = [each for each in found if _standing(each) != best]

    by_number: dict[int, list[Rank]] = {}
    for each in sorted(chosen, key=lambda each: each.started_at):
        same_number = by_number.setdefault(each.process.info.rank, [])
        free = next((rank for rank in same_number if _has_ended(rank[-1], each)), None)
        if free:
            free.append(each)
        else:  # it ran alongside, without a process group to give it a rank
            same_number.append([each])
    return Ranks([rank for number in sorted(by_number) for rank in by_number[number]], left_out)


def _loop_of(process: StoredProcess, thread: ThreadRows) -> Loop | None:
    ended = _ended_normally(process)
    return find_loop(thread.rows, ended_normally=ended, suspensions=process.suspensions)


def _ended_normally(process: StoredProcess) -> bool:
    return process.end is not None and process.end.outcome == "complete"


def _standing(each: ProcessLoop) -> tuple[bool, bool, bool]:
    """A thread that only prefetches, or a process that only evaluates, is not the training loop."""
    loop = each.loop
    has_steps = len(loop.step_s) > 0
    return loop.trains and has_steps, loop.is_marked, has_steps


def _has_ended(earlier: ProcessLoop, later: ProcessLoop) -> bool:
    if earlier.process.info.id == later.process.info.id:  # and so on one clock
        return earlier.loop.end_ns <= later.loop.start_ns + CLOCK_SLACK_NS
    is_restart = earlier.process.info.attempt != later.process.info.attempt
    return is_restart or earlier.started_at + earlier.loop.wall_s <= later.started_at
