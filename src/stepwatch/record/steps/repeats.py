"""A short cut through long runs of identical steps, which is most of what a fast loop logs.

The rules for steps cost about a microsecond an event. In a steady loop they do the same every
time, so we watch what a copy of them does with one step, and do that to whole columns. The rows
are the same as the rules would give.
"""

import copy
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from stepwatch.record.native.core import core
from stepwatch.record.native.events import CODE_AT, EVENT
from stepwatch.record.sampling.samples import Sample, samples_before
from stepwatch.record.steps.segmenter import Segmenter
from stepwatch.record.steps.stepper import Stepper
from stepwatch.store.rows import PHASES, ROW

# Each of a step's intervals is given its own bit, and a row's floats hold 24.
_MAX_PERIOD = 24
_MIN_REPEATS = 30  # the rules run over some 24 steps of a new run in any case
_SETTLE = 6  # steps after which the rules hold nothing from before
_MAX_TEMPLATES = 64  # bounds memory, since each new iterator gives a new one
_REST_SIZE = 12  # of a row's columns after the phases


class _Run(NamedTuple):
    """A stretch of the log in which one step's events repeat."""

    start: int  # in bytes
    step: bytes  # its events, without their times
    repeats: int


class _Template(NamedTuple):
    """What the rules do with each interval between a repeating step's events."""

    phases: bytes  # of each interval
    lags: bytes  # how many rows later each comes out
    rest: tuple[int, ...]  # the columns after the phases


class Rules:
    """One thread's segmenter and stepper."""

    def __init__(self, start_ns: int) -> None:
        self.stepper = Stepper()
        self.segmenter = Segmenter(start_ns, self.stepper.push, lead=True)
        self.unplaced: deque[Sample] = deque()  # in order, and given before the events after them

    def feed(self, events: bytes) -> bytes:
        """Return the rows that are now final."""
        done = 0
        for index, sample in samples_before(self.unplaced, events):
            if index * EVENT.size > done:
                self.segmenter.feed_packed(events[done : index * EVENT.size])
            self.segmenter.place(sample)
            done = index * EVENT.size
            core.make_way()
        self.segmenter.feed_packed(events[done:])
        return self.stepper.take_rows()

    @property
    def in_backward(self) -> bool:
        return self.segmenter.in_backward

    @property
    def ended_passes(self) -> int:
        return self.segmenter.ended_passes

    @property
    def state(self) -> tuple[int, bool]:
        """The phase after the last event, and whether that is in an evaluation."""
        return self.segmenter.phase, self.segmenter.is_evaluating

    def place_the_rest(self, *, final: bool) -> None:
        while self.unplaced:  # after the last event, and so before the next
            self.segmenter.place(self.unplaced.popleft())
        if final:
            self.segmenter.guess_gap_samples()

    def preview(self, end_ns: int | None) -> bytes:
        return self.stepper.preview(self.segmenter.tail(end_ns))


class FastRules(Rules):
    """The same rules, which take the short cut wherever steps repeat."""

    def __init__(self, start_ns: int) -> None:
        super().__init__(start_ns)
        self._templates: dict[bytes, _Template | None] = {}

    def feed(self, events: bytes) -> bytes:
        rows: list[bytes | memoryview] = []
        done = 0
        for run in _find_runs(events):
            step_size = len(run.step)
            settled, end = run.start + _SETTLE * step_size, run.start + run.repeats * step_size
            rows.append(super().feed(events[done : settled - step_size]))
            rows.append(last_rows := super().feed(events[settled - step_size : settled]))
            done = settled
            if (skipped := self._feed_run(events, run, last_rows)) is not None:
                rows.append(skipped)
                done = end
        rows.append(super().feed(events[done:]))
        return b"".join(rows)

    def _feed_run(self, events: bytes, run: _Run, last_rows: bytes) -> memoryview | None:
        """`last_rows` is what the rules gave for the last step that they have seen of the run."""
        if len(last_rows) != ROW.size or self.stepper.is_undecided:
            return None
        key = run.step + last_rows[-_REST_SIZE:]
        if key not in self._templates:
            if len(self._templates) >= _MAX_TEMPLATES:
                self._templates.clear()
            trial = Rules(0)
            trial.stepper, trial.segmenter = copy.deepcopy((self.stepper, self.segmenter))
            self._templates[key] = _learn(trial, run.step)
        template = self._templates[key]
        if not template:
            return None
        core.make_way()
        # From the row of the last settling step on.
        first = (run.start + (_SETTLE - 1) * len(run.step)) // EVENT.size
        count = run.repeats - _SETTLE + 1
        rows = core.repeat_rows(events, first, count, *template[:2], last_rows, len(PHASES))
        is_alike = ROW.unpack(last_rows)[1 + len(PHASES) :] == template.rest
        if not (is_alike and rows.startswith(last_rows)):  # the same events, in another state
            del self._templates[key]
            return None
        last = run.start + (run.repeats - _SETTLE) * len(run.step)
        for index, sample in samples_before(self.unplaced, memoryview(events)[run.start : last]):
            sample.phase = template.phases[index % len(template.phases)]
        core.make_way()
        # The last steps bring the rules up to date. The rows that they give span the jump.
        super().feed(events[last : last + _SETTLE * len(run.step)])
        return memoryview(rows)[ROW.size :]


def _learn(trial: Rules, step: bytes) -> _Template | None:
    """None unless each step gives one row, and each of its intervals goes to one place."""
    events, now_ns, rows = list(EVENT.iter_unpack(step)), trial.segmenter.now_ns, []
    for turn in range(2 * _SETTLE):
        timed = bytearray()
        for index, (_, *event) in enumerate(events):
            now_ns += 1 << index if turn == _SETTLE else 0
            timed += EVENT.pack(now_ns, *event)
        row = trial.feed(bytes(timed))
        if len(row) != ROW.size:
            return None
        rows.append(ROW.unpack(row))

    rests = {row[1 + len(PHASES) :] for row in rows}
    places = [
        [
            (phase, lag)
            for lag, row in enumerate(rows[_SETTLE:])
            for phase, bits in enumerate(row[1 : 1 + len(PHASES)])
            if int(bits) >> index & 1
        ]
        for index in range(len(events))
    ]
    if len(rests) > 1 or any(len(place) != 1 or place[0][1] >= _SETTLE - 1 for place in places):
        return None
    phases, lags = map(bytes, zip(*(place[0] for place in places), strict=True))
    return _Template(phases, lags, rests.pop())


def _find_runs(events: bytes) -> Iterator[_Run]:
    for first, period, repeats in core.find_runs(events, _MAX_PERIOD, _MIN_REPEATS):
        # Always from the same event, wherever the log was cut, so that one template serves.
        codes = events[first * EVENT.size + CODE_AT : (first + period) * EVENT.size : EVENT.size]
        start = (first + codes.index(min(codes))) * EVENT.size
        step = bytearray(events[start : start + period * EVENT.size])
        memoryview(step).cast("q")[:: EVENT.size // 8] = memoryview(bytes(8 * period)).cast("q")
        yield _Run(start, bytes(step), repeats - 1)
