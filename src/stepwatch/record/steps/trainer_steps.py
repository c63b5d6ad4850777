"""The rules for steps under a trainer, which says itself where its batches and phases are.

Nothing is guessed. Each moment belongs to the innermost open call that may interrupt the others.
"""

from collections import deque
from collections.abc import Iterable
from typing import Final

from stepwatch.record.native.core import core
from stepwatch.record.native.events import (
    BATCH_SIZE_SHIFT,
    CALL_OF,
    CODE_COUNT,
    END_OF,
    ENDS_OF_BACKWARD,
    EVENT,
    FIRST_INSTANT,
    PHASE_OF,
    RAISED,
    TRAINERS_CALLS,
    Event,
)
from stepwatch.record.sampling.samples import Sample, samples_before
from stepwatch.record.steps.definition import TURNS_TO_A_BATCH
from stepwatch.record.steps.segment import LoaderIteration
from stepwatch.store import rows
from stepwatch.store.rows import DATA, HOOKS, OTHER, PHASES, ROW, VALIDATION, RowFlag

# These bound the memory of a stage that never loads again, drops no iterator or ends no call.
_MAX_GROUP, _MAX_PASSES, _MAX_DEPTH = 4096, 64, 256
_EVALUATED = RowFlag.EVALUATION | RowFlag.FETCHED | RowFlag.NO_GRAD
_TRAINED = RowFlag.STEP | RowFlag.FETCHED | RowFlag.TRAINED
_IS_COMPLETE = RowFlag.LEAD | RowFlag.STEP | RowFlag.EVALUATION
_NEEDS_ENDING = frozenset(
    {Event.ITERATE_END, Event.FETCH_END, Event.OPTIMIZER_END}
    | {Event.BATCH_END, Event.EXTRA_BATCH_END, Event.VALIDATE_END}
)


def _phase_within(outer: int, code: int, own: int) -> int:
    if code in (Event.GC, Event.COMPILE, Event.STALL):
        return own
    if outer in (rows.CHECKPOINT, rows.COMPILE):
        return outer
    if (
        own == rows.CHECKPOINT
        or (own == rows.SYNC and outer != DATA)
        or (own == HOOKS and code in TRAINERS_CALLS)
    ):
        return own
    if outer == VALIDATION or (outer in (DATA, HOOKS) and code not in TRAINERS_CALLS):
        return own if outer == DATA and own == rows.ENVIRONMENT else outer
    return own


# By the phase outside, the call's code, and for a trainer's call the phase that it states.
_WITHIN: Final = [
    [
        [_phase_within(outer, code, own) for own in range(len(PHASES))]
        if code in TRAINERS_CALLS
        else _phase_within(outer, code, PHASE_OF.get(code, outer))
        for code in range(CODE_COUNT)
    ]
    for outer in range(len(PHASES))
]


class _Row:
    """A step, a validation or the time between them, while its totals still grow."""

    __slots__ = ("batches", "flags", "has_fetch", "samples", "start_ns", "times")

    def __init__(self, start_ns: int, flags: int) -> None:
        self.start_ns, self.flags = start_ns, flags | RowFlag.GUIDED
        self.times: list[float] = [0] * len(PHASES)
        self.batches = self.samples = 0
        self.has_fetch = False


class TrainerRules:
    """Turns one thread's events into rows, over one stage of a trainer."""

    def __init__(self, start_ns: int, trains: bool) -> None:
        self.unplaced: deque[Sample] = deque()
        self._now_ns, self._phase = start_ns, OTHER
        self._calls: list[tuple[int, int]] = []  # the code that ends each, and the phase before
        self._batch_flags = _TRAINED if trains else _EVALUATED
        self._row = _Row(start_ns, RowFlag.LEAD)
        self._group: list[_Row] = []  # steps that share the first one's fetch
        self._packed = bytearray()
        self._batches_open = self._validations_open = 0
        # By iterator, with the sizes of its unused batches.
        self._passes: dict[int, tuple[LoaderIteration, deque[int]]] = {}
        self._subject = self._batch_size = 0
        self.ended_passes = 0  # of those that were trained on

    @property
    def in_backward(self) -> bool:
        return any(end in ENDS_OF_BACKWARD for end, _ in self._calls)

    @property
    def state(self) -> tuple[int, bool]:
        return self._phase, bool(self._validations_open) or self._batch_flags == _EVALUATED

    def feed(self, events: bytes) -> bytes:
        """Return the rows that are now final."""
        done = 0
        for index, sample in samples_before(self.unplaced, events):
            self._feed(EVENT.iter_unpack(events[done : index * EVENT.size]))
            sample.phase, done = self._phase, index * EVENT.size
        self._feed(EVENT.iter_unpack(events[done:]))
        packed, self._packed = self._packed, bytearray()
        return bytes(packed)

    def place_the_rest(self, *, final: bool) -> None:
        while self.unplaced:
            self.unplaced.popleft().phase = self._phase

    def preview(self, end_ns: int | None) -> bytes:
        """The remaining rows, up to the last event."""
        if self._shares_fetch(self._row):
            return _packed([*self._group, self._row])
        return _packed(self._group) + _packed([self._row])

    def _feed(self, events: Iterable[tuple[int, int, int, int]]) -> None:
        calls, phase, now_ns, times = self._calls, self._phase, self._now_ns, self._row.times
        for time_ns, detail, code, _ in events:
            if time_ns > now_ns:
                times[phase] += time_ns - now_ns
                now_ns = time_ns
            if calls and calls[-1][0] == code:
                phase = calls.pop()[1]
                if code in _NEEDS_ENDING:
                    self._end(CALL_OF[code], detail, phase)
            elif code == Event.PART and len(calls) < _MAX_DEPTH and phase != rows.GC:
                calls.append((Event.PART_END, phase))
                phase = _WITHIN[phase][code][detail]  # type: ignore[index]
            else:
                self._phase, self._now_ns = phase, now_ns
                self._handle(code, detail)
                phase, times = self._phase, self._row.times
        self._phase, self._now_ns = phase, now_ns

    def _handle(self, code: int, detail: int) -> None:
        calls = self._calls
        if calls and calls[-1][0] == Event.GC_END:  # on another thread, since this one goes on
            self._phase = calls.pop()[1]
        if code >= FIRST_INSTANT:
            self._instant(code, detail)
        elif code in END_OF:
            self._begin(code, detail)
        elif any(end == code for end, _ in calls):
            end = None
            while end != code:  # an optimizer that raises logs no end
                end, self._phase = calls.pop()
                self._end(CALL_OF[end], detail if end == code else RAISED, self._phase)
        elif CALL_OF[code] in TRAINERS_CALLS and not calls and detail != RAISED:
            # It began before the first event, as a device's stretch can.
            times, unnamed_ns = self._row.times, self._row.times[OTHER]
            times[OTHER] = 0
            times[detail] += unnamed_ns

    def _begin(self, code: int, detail: int) -> None:
        if len(self._calls) >= _MAX_DEPTH:
            return
        outer, row = self._phase, self._row
        if not (self._batches_open or self._validations_open):
            is_trainers = outer == OTHER or code in TRAINERS_CALLS
            if code == Event.VALIDATE:
                self._cut(_EVALUATED)
            elif code in TURNS_TO_A_BATCH and is_trainers and row.flags & _IS_COMPLETE:
                self._cut(0)
        within = _WITHIN[outer][code]
        self._phase = within if isinstance(within, int) else within[detail]
        self._calls.append((END_OF[code], outer))
        if code in (Event.BATCH, Event.EXTRA_BATCH):
            self._batches_open += 1
        elif code == Event.VALIDATE:
            self._validations_open += 1
        elif self._phase in (rows.ROLLOUT, rows.ENVIRONMENT):
            self._row.flags |= RowFlag.ROLLED_OUT
        elif code in (Event.ITERATE, Event.FETCH, Event.LOAD) and self._phase == DATA:
            if not self._row.has_fetch:
                self._row.has_fetch = True
                self._close_group()
            self._subject = detail

    def _end(self, code: int, detail: int, outer: int) -> None:
        row = self._row
        if code == Event.VALIDATE:
            self._validations_open -= 1
        elif code in (Event.BATCH, Event.EXTRA_BATCH):
            self._batches_open -= 1
            if detail == RAISED or self._batches_open:
                return
            row.batches += 1
            if not self._validations_open:
                row.flags |= self._batch_flags
                row.samples = self._use_batch()
        elif outer in (HOOKS, VALIDATION, rows.CHECKPOINT):
            return
        elif detail == RAISED:
            self.ended_passes += code == Event.FETCH and self._batch_flags == _TRAINED
        elif code == Event.OPTIMIZER:
            row.flags |= RowFlag.UPDATED if self._batch_flags == _TRAINED else 0
        elif code == Event.ITERATE:
            size, all_full = divmod(self._batch_size, 2)
            self._add_pass(detail, LoaderIteration(self._subject, size, bool(all_full)))
            self._batch_size = 0
        elif code == Event.FETCH and self._subject in self._passes:
            source, unused = self._passes[self._subject]
            unused.append(source.count_batch(detail >> BATCH_SIZE_SHIFT))

    def _instant(self, code: int, detail: int) -> None:
        if code == Event.BATCH_SIZE and self._phase == DATA:
            self._batch_size = detail
        elif code == Event.DROPPED and not self._calls and self._row.flags & RowFlag.EVALUATION:
            self._cut(0)  # metrics over all batches are no part of the last
        elif code == Event.STEP:
            self._row.flags |= RowFlag.MARKED  # the trainer's own edge follows soon

    # Samples in a batch

    def _add_pass(self, iterator: int, source: LoaderIteration) -> None:
        self._passes = {key: x for key, x in self._passes.items() if x[0].loader != source.loader}
        if len(self._passes) >= _MAX_PASSES:
            del self._passes[next(iter(self._passes))]
        self._passes[iterator] = source, deque(maxlen=_MAX_GROUP)

    def _use_batch(self) -> int:
        """Its samples, or 0 if combined loaders differ in that."""
        queues = [unused for _, unused in self._passes.values() if unused]
        sizes = {unused.popleft() for unused in queues}
        return sizes.pop() if len(sizes) == 1 else 0

    # Rows

    def _shares_fetch(self, row: _Row) -> bool:
        has_room = 0 < len(self._group) < _MAX_GROUP
        return (
            has_room and bool(row.flags & self._group[0].flags & RowFlag.STEP) and not row.has_fetch
        )

    def _cut(self, flags: int) -> None:
        ended, self._row = self._row, _Row(self._now_ns, flags)
        if not self._shares_fetch(ended):
            self._close_group()
        self._group.append(ended)

    def _close_group(self) -> None:
        group, self._group = self._group, []
        for _, unused in self._passes.values() if group else ():
            if len(unused) > 1:  # a step takes several batches. One may be fetched ahead
                unused.clear()
                for row in group:
                    row.samples = 0
        self._packed += _packed(group)


def _packed(group: list[_Row]) -> bytes:
    core.make_way()
    if len(group) == 1:
        row = group[0]
        return ROW.pack(row.start_ns, *row.times, row.samples, row.batches, row.flags)
    share_ns = sum(row.times[DATA] for row in group) / max(1, len(group))
    return b"".join(
        ROW.pack(
            row.start_ns,
            *(share_ns if phase == DATA else ns for phase, ns in enumerate(row.times)),
            row.samples,
            row.batches,
            row.flags | RowFlag.SHARED_FETCH,
        )
        for row in group
    )
