"""Puts segments together into rows: steps, evaluation batches, and the time between them.

What a fetched batch was for is only known later, so recent segments wait here. A *group* is a
run of fetches and the training work that follows it; it has one step for each batch.
definition.py decides which batches and work belong together.
"""

import copy
from collections import Counter
from typing import NamedTuple

from stepwatch.record.steps.definition import (
    EVALUATED,
    awaits_backward,
    continues_turn,
    is_zipped,
    was_passed_over,
)
from stepwatch.record.steps.segment import Hint, LoaderIteration, Segment, joined
from stepwatch.store.rows import DATA, FORWARD, OTHER, RowFlag

_NOT_A_STEP = 0
# These two bound the memory of a loop that never trains, or that never fetches again.
_MAX_WAITING, _MAX_WORK = 512, 4096
_ROUNDING = 0.5  # a step's rounds are an average, and a group's are whole
_UNMERGEABLE = RowFlag.ABANDONED | RowFlag.MARKED


class _Group(NamedTuple):
    """A run of fetches, and the training work that follows it."""

    ahead: list[Segment]  # batches with no work of their own
    work: list[Segment]
    sizes: list[int]  # one for each batch

    @property
    def rounds(self) -> int:
        return sum(segment.rounds for segment in self.work)


class Stepper:
    """Takes one thread's segments in order, and gives each row once it can no longer change."""

    def __init__(self) -> None:
        self._rows = bytearray()
        self._last: Segment | None = None  # the newest row, which may still grow
        self._last_kind = _NOT_A_STEP
        self._waiting: list[Segment] = []
        self._only_reading: LoaderIteration | None = None  # too long without training to wait for
        self._group: _Group | None = None
        self._source: LoaderIteration | None = None
        self._unfetched: Segment | None = None  # work with no fetch, waiting for its optimizer
        self._last_parts: tuple[Segment, Segment, Segment] | None = None  # it, and its two rounds
        self._has_trained = False

        # A loop that fetches ahead has more batches than work in a pass's first group. That
        # group waits for the next, which shows how many rounds of work make a step.
        self._is_first_group = False
        self._first_group: _Group | None = None
        self._rounds_per_step = 1.0
        self._lookahead: list[int] = []
        self._rounds_on_a_single_batch = 0  # in the last group, if it had only one
        self._work_per_shared_batch = 0  # in the last group, if its batches were fetched together

    @property
    def is_undecided(self) -> bool:
        """Whether batches are waiting to learn what they were for."""
        return len(self._waiting) > 1

    def take_rows(self) -> bytes:
        """Take the rows that will not change."""
        rows, self._rows = self._rows, bytearray()
        return bytes(rows)

    def preview(self, tail: Segment) -> bytes:
        """The remaining rows, were the run to end with `tail`."""
        ended = copy.copy(self)
        ended._rows, ended._waiting = bytearray(), self._waiting[:]
        ended._group = self._group and self._group._replace(work=self._group.work[:])
        ended.push(tail)
        ended._flush()
        return bytes(ended._rows) + (ended._last.pack(ended._last_kind) if ended._last else b"")

    def push(self, segment: Segment) -> None:
        flags = segment.flags
        if flags & Hint.UPDATED_LATE:
            segment = self._credit_update(segment)
        if flags & RowFlag.TRAINED:
            self._has_trained = True
            if segment.source:
                self._open_group(segment.source, segment)
            else:
                self._add_work(segment)
        elif segment.source:
            self._wait(segment, segment.source)
        elif flags & (RowFlag.LEAD | RowFlag.REQUEST):
            self._flush()
            self._emit(segment, _NOT_A_STEP)
        else:
            self._add_idle(segment)
        if flags & RowFlag.MARKED:
            self._flush(at_mark=True)

    def _flush(self, at_mark: bool = False) -> None:
        self._close_group()
        self._release_first_group()
        self._release_unfetched()
        self._release_waiting(at_mark)

    # Rows

    def _emit(self, segment: Segment, kind: int) -> None:
        if self._last:
            self._rows += self._last.pack(self._last_kind)
        self._last, self._last_kind = segment, kind

    def _add_idle(self, segment: Segment) -> None:
        if self._waiting:
            self._waiting[-1] += segment
        elif self._group:
            self._group.work[-1] += segment
        elif self._unfetched:
            self._unfetched += segment
        elif self._last and not self._last.flags & (RowFlag.LEAD | RowFlag.MARKED):
            self._last += segment
        else:
            self._emit(segment, _NOT_A_STEP)

    def _emit_untrained(self, segment: Segment, at_mark: bool = False) -> None:
        self._release_first_group()
        self._release_unfetched()
        source, last = segment.source, self._last
        evaluated = segment.flags & EVALUATED
        if not evaluated and at_mark:
            self._emit(segment, RowFlag.STEP)
        elif not evaluated and source and source.trained:  # skipped, or fetched before a break
            unused = segment.copy()
            unused.times[OTHER] += unused.times[FORWARD]
            unused.times[FORWARD] = unused.samples = unused.batches = 0
            self._emit(unused, _NOT_A_STEP)
        elif (
            last
            and self._has_trained  # otherwise these may be an inference loop's steps
            and self._last_kind == RowFlag.EVALUATION
            and not (last.flags | segment.flags) & _UNMERGEABLE
        ):
            self._last = last + segment
        else:
            self._emit(segment, RowFlag.EVALUATION)

    # Batches that have not been trained on

    def _wait(self, segment: Segment, source: LoaderIteration) -> None:
        self._close_group()
        if len(self._waiting) >= _MAX_WAITING:
            # A training batch may be waiting for this whole evaluation to end.
            first = self._waiting[0]
            kept = [self._waiting.pop(0)] if first.source is not source else []
            self._release_waiting()
            self._waiting, self._only_reading = kept, source
        if source is self._only_reading or (segment.flags & RowFlag.NO_GRAD and not self._waiting):
            self._emit_untrained(segment)
        else:
            self._waiting.append(segment)

    def _release_waiting(self, at_mark: bool = False) -> None:
        waiting, self._waiting = self._waiting, []
        for segment in waiting:
            self._emit_untrained(segment, at_mark)

    def _claim_waiting(
        self, source: LoaderIteration, work: Segment
    ) -> tuple[list[Segment], Segment]:
        """Take the batches that belong to `work`, and emit the others.

        Return those from `source`, and `work` with any batches that were zipped with its own.
        """
        waiting, self._waiting, self._only_reading = self._waiting, [], None
        counts = Counter(segment.source for segment in [*waiting, work])
        own = work if work.source else next(s for s in reversed(waiting) if s.source is source)
        evaluated, is_first = EVALUATED & ~own.flags, self._source is None
        ahead: list[Segment] = []
        zipped: list[Segment] = []
        for segment in waiting:
            other = segment.source
            if not other or segment.flags & evaluated:
                self._emit_untrained(segment)
            elif other is source:
                ahead.append(_with_zipped(zipped, segment))
                zipped = []
            elif counts[other] <= counts[source] + 1 and is_zipped(segment, source, work, is_first):
                other.trained = True
                was_used = not was_passed_over(segment, work)
                zipped.append(segment.copy(RowFlag.OTHER_BATCH_USED) if was_used else segment)
            else:
                self._emit_untrained(segment)
        return ahead, _with_zipped(zipped, work)

    # Groups

    def _open_group(self, source: LoaderIteration, work: Segment) -> None:
        self._close_group()
        if self._unfetched:
            self._release_unfetched()
        ahead: list[Segment] = []
        sizes = [work.samples] if work.source else []
        if self._waiting:
            ahead, work = self._claim_waiting(source, work)
            sizes = [segment.samples for segment in ahead] + ([work.samples] if sizes else [])
        self._is_first_group = source is not self._source
        if self._is_first_group:
            self._release_first_group()
            self._source, self._lookahead = source, []
        self._group = _Group(ahead, [work], sizes)

    def _add_work(self, work: Segment) -> None:
        """Place work that has no fetch of its own."""
        source = work.consumes
        if self._waiting:
            latest = self._waiting[-1]
            if not source and latest.source and latest.source.trained:
                source = None if latest.flags & RowFlag.NO_GRAD else latest.source
            if not source and latest.source and awaits_backward(latest, work):
                self._open_group(latest.source, work)
                self._is_first_group = False
                return
            if source and any(segment.source is source for segment in self._waiting):
                self._open_group(source, work)
                return
            self._release_waiting()

        group = self._group
        if group and (
            (source and source is self._source)
            or group.rounds + _ROUNDING < len(group.sizes) * self._rounds_per_step
        ):
            if len(group.work) < _MAX_WORK and (len(group.sizes) > 1 or self._lookahead):
                group.work.append(work)
            else:
                group.work[-1] += work
            return

        self._close_group()
        if source:
            self._group = _Group([], [work], [])  # more work on a batch, after a validation
        elif self._lookahead and self._source and self._source.exhausted:
            fetched_earlier = work.copy(RowFlag.FETCHED)
            fetched_earlier.samples = self._lookahead[0]
            self._group = _Group([], [fetched_earlier], self._lookahead)
            self._lookahead, self._is_first_group = [], True
        else:
            self._add_unfetched(work)

    def _credit_update(self, segment: Segment) -> Segment:
        if not self._group:
            return segment.copy(RowFlag.UPDATED)
        self._group.work[-1] = self._group.work[-1].copy(RowFlag.UPDATED)
        return segment

    def _close_group(self) -> None:
        group, self._group = self._group, None
        if not group:
            return
        source = self._source
        if self._first_group:
            if group.sizes:
                self._rounds_per_step = group.rounds / len(group.sizes)
            fetches_singly = len(group.sizes) == 1 and not (source and source.exhausted)
            self._release_first_group(is_one_step=fetches_singly)
        is_last = self._work_per_shared_batch and source and source.exhausted
        if self._lookahead and is_last and group.rounds > len(group.sizes):
            # The last group of a pass also works off what was fetched ahead.
            group = group._replace(sizes=self._lookahead + group.sizes)
            self._is_first_group = True
        if len(group.sizes) > 1 and self._is_first_group:
            self._first_group = group
        elif group.ahead or len(group.work) > 1:
            self._emit_group(group)
        else:
            self._work_per_shared_batch = 0
            self._emit(group.work[0], RowFlag.STEP if group.sizes else _NOT_A_STEP)
        self._rounds_on_a_single_batch = group.rounds if len(group.sizes) == 1 else 0
        self._is_first_group = False

    def _release_first_group(self, is_one_step: bool = False) -> None:
        group, self._first_group = self._first_group, None
        if group:
            steps = 1 if is_one_step else max(1, round(group.rounds / self._rounds_per_step))
            self._lookahead = group.sizes[steps:]
            self._emit_group(group._replace(sizes=group.sizes[:steps]))

    def _emit_group(self, group: _Group) -> None:
        ahead, work, sizes = group
        if self._work_per_shared_batch and len(work) < len(sizes):
            # The loop was left part of the way through the batches that it had fetched together.
            sizes = sizes[: max(1, round(len(work) / self._work_per_shared_batch))]
        count = len(sizes)
        self._work_per_shared_batch = len(work) // count if count > 1 else 0
        if count <= 1:
            steps = [joined(ahead + work).copy()]
        elif len(work) >= count and group.rounds > self._rounds_on_a_single_batch:
            steps = _share_fetch(ahead, work, count)
        else:  # the batches' losses were summed, or some were skipped
            steps = [segment.copy(RowFlag.NO_ROUND) for segment in ahead[: count - 1]]
            steps.append(joined(ahead[count - 1 :] + work).copy())
        for step, size in zip(steps, sizes or [0], strict=False):
            step.samples, step.batches = size, min(count, 1)
            step.flags |= RowFlag.FETCHED
            skipped = step.flags & RowFlag.NO_ROUND and was_passed_over(step, work[0])
            self._emit(step, RowFlag.STEP if count and not skipped else _NOT_A_STEP)

    # Steps with no fetch

    def _add_unfetched(self, work: Segment) -> None:
        """A step ends with its optimizer, or with the last of several different ones."""
        self._release_first_group()
        if work.flags & Hint.OWN_BATCH:
            if earlier := self._unfetched:  # the pass that this one was seen to repeat
                self._emit(earlier, RowFlag.STEP)
            self._unfetched = None
            self._emit(work, RowFlag.STEP)
            return
        work = self._unfetched + work if self._unfetched else work
        self._unfetched = None if work.optimizers else work
        if not work.optimizers:
            return
        last = self._last
        if last and self._last_kind == RowFlag.STEP and continues_turn(last, work):
            self._last = last + work
            self._last_parts = self._last, last, work
            return
        if self._last_parts:
            whole, earlier, later = self._last_parts
            if whole is last and later.optimizers == work.optimizers:
                # The second optimizer goes on alone, so it began a new stage.
                self._last = earlier
                self._emit(later, RowFlag.STEP)
        self._emit(work, RowFlag.STEP)

    def _release_unfetched(self) -> None:
        work, self._unfetched = self._unfetched, None
        if work:
            self._emit(work, _NOT_A_STEP)


def _with_zipped(zipped: list[Segment], batch: Segment) -> Segment:
    if not zipped:
        return batch
    both = joined([*zipped, batch])
    both.batches = batch.batches
    if any(segment.samples != both.samples for segment in zipped):
        both.samples = 0
    return both


def _share_fetch(ahead: list[Segment], work: list[Segment], count: int) -> list[Segment]:
    edges = [len(work) * index // count for index in range(count + 1)]
    steps = [joined(work[edges[i] : edges[i + 1]]).copy(RowFlag.SHARED_FETCH) for i in range(count)]
    if ahead:
        steps[0] = joined([*ahead, steps[0]])
    share_ns = sum(step.times[DATA] for step in steps) / count
    for step in steps:
        step.times[DATA] = share_ns
    return steps
