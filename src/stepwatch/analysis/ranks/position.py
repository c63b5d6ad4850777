"""Where each rank was when it last wrote, and whether it was waiting for the others."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stepwatch.analysis.ranks.collectives import GRADIENTS, collective_in
from stepwatch.analysis.run.loop import has
from stepwatch.analysis.stacks import Frame, Stack
from stepwatch.store.reader import StoredProcess
from stepwatch.store.records import CollectiveCall, Outcome, Process, Progress, Stall
from stepwatch.store.rows import BACKWARD, CHECKPOINT, COMPILE, DATA, OTHER, SYNC, RowFlag

_TAKES_LONG = re.compile(r"(?i)(?!.*(train|fit|main))(.*_)?(save|checkpoint|ckpt|eval|valid)")
_EXCUSED_S = 3600  # after which even a validation, a checkpoint or a compilation counts as a hang
_UNKNOWN = Progress(None, 0)


@dataclass(frozen=True, eq=False)
class RankPosition:
    """How far one rank had got when it last wrote: its steps, its collectives and its stack."""

    info: Process
    steps: int
    without_backward: int  # of those
    passed_over: int  # training batches since the last step, but for the one at hand
    has_loader: bool
    progress: Progress
    stall: Stall | None
    outcome: Outcome | None
    has_ended: bool
    was_signalled: bool
    active_s: float  # for how long it gave signs of life after its last step
    has_schemes: bool
    unanswered_from: int | None = None  # the first of its collectives that some rank lacks

    @classmethod
    def of(cls, process: StoredProcess) -> "RankPosition":
        steps, stepped_ns, seen_ns = 0, 0, process.resources[-1].time_ns if process.resources else 0
        without_backward, passed_over, has_loader = 0, 0, False
        for thread in (each for each in process.threads.values() if len(each.rows)):
            rows = thread.rows
            is_step = has(rows["flags"], RowFlag.STEP | RowFlag.MARKED)
            if (count := thread.earlier_steps + int(is_step.sum())) > steps:
                since = rows["flags"][np.flatnonzero(is_step).max(initial=0) :]
                steps, passed_over = count, max(0, int((since == RowFlag.FETCHED).sum()) - 1)
                without_backward = int(has(rows["flags"], RowFlag.NO_ROUND).sum())
            has_loader |= bool(has(rows["flags"], RowFlag.FETCHED).any())
            stepped_ns = max(stepped_ns, int(rows["start_ns"][is_step].max(initial=0)))
            seen_ns = max(seen_ns, int(rows["start_ns"][-1]) + int(rows["phase_ns"][-1].sum()))
        return cls(
            info=process.info,
            steps=steps,
            without_backward=without_backward,
            passed_over=passed_over,
            has_loader=has_loader,
            progress=process.progress or _UNKNOWN,
            stall=process.stall,
            outcome=process.end.outcome if process.end else None,
            has_ended=bool(process.end or process.stopped_writing or process.unread_bytes),
            was_signalled=bool(process.signal),
            active_s=(seen_ns - stepped_ns) / 1e9,
            has_schemes=bool(process.schemes),
        )

    @cached_property
    def stack(self) -> Stack:
        frames = self.stall.threads[0].frames if self.stall and self.stall.threads else []
        return Stack(tuple(Frame(function, line, "") for function, line in frames))

    @cached_property
    def calls(self) -> dict[int, list[CollectiveCall]]:
        """By number. Those on a group's second backend share the number of the next."""
        calls: dict[int, list[CollectiveCall]] = {}
        for call in self.progress.calls:
            calls.setdefault(call.number, []).append(call)
        return calls

    def has_calls_from(self, number: int) -> bool:
        return self.progress.calls_from is not None and self.progress.calls_from <= number

    @property
    def idle_s(self) -> float:
        return self.stall.idle_ns / 1e9 if self.stall else 0.0

    @property
    def is_in_collective(self) -> bool:
        return bool(self.stall and self.stall.phase == SYNC)

    @property
    def is_leaving(self) -> bool:
        """NCCL's shutdown may wait for the other ranks."""
        return any(
            x.function.name == "destroy_process_group" and x.is_torch("distributed_c10d.py")
            for x in self.stack.frames
        )

    @property
    def is_gone(self) -> bool:
        """It has finished, and will make no more collectives."""
        return self.is_leaving or (self.outcome == "complete" and not self.stall)

    @property
    def waits(self) -> bool:
        """On a device a rank runs past a collective, and stops at whichever call needs a result."""
        is_ahead = bool(self.stall) and self.unanswered_from is not None
        return is_ahead or self.is_in_collective or self.is_leaving

    @property
    def is_evaluating(self) -> bool:
        return bool(self.stall and self.stall.is_evaluating)

    @property
    def steps_begun(self) -> int:
        is_in_step = self.stack.in_model or (self.stall and self.stall.phase == BACKWARD)
        is_in_step = is_in_step or collective_in(self.stack.frames) == GRADIENTS
        return self.steps + bool(is_in_step and not self.is_evaluating)

    @property
    def skipped(self) -> int:
        return self.without_backward + self.passed_over

    @property
    def is_excused(self) -> bool:
        """A validation, a checkpoint or a compilation may take long."""
        stall, own = self.stall, self.stack.own
        if not stall or self.waits or self.idle_s >= _EXCUSED_S:
            return False
        is_named_so = stall.phase == OTHER and any(_TAKES_LONG.match(x.function.name) for x in own)
        is_expected = stall.phase in (CHECKPOINT, COMPILE) or stall.is_evaluating or is_named_so
        return is_expected and stall.phase != DATA


def side_by_side(positions: list[RankPosition]) -> list[RankPosition]:
    """The same positions, with what only the other ranks' counts of collectives can say."""
    if len({each.info.attempt for each in positions}) > 1:  # a restart counts from 0 again
        positions = [replace(each, progress=_UNKNOWN) for each in positions]
    counts = [x.progress.collectives for x in positions if x.progress.collectives is not None]
    least = min(counts, default=0)

    def compared(each: RankPosition) -> RankPosition:
        if (each.progress.collectives or 0) > least:
            return replace(each, unanswered_from=least)
        timed_out = each.is_in_collective and (each.outcome == "failed" or not counts)
        if each.outcome in ("complete", "failed") and not timed_out:
            return replace(each, stall=None)  # it got to its end by itself
        return each

    return list(map(compared, positions))
