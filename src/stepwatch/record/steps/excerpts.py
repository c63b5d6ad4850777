"""Keeps the order of phases in a thread's first and slowest rows, which hold only totals."""

import heapq
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import sub

from stepwatch.record.native.core import core
from stepwatch.record.native.events import EVENT
from stepwatch.record.sampling.samples import Sample
from stepwatch.record.steps.segmenter import Segmenter
from stepwatch.record.steps.trainer_steps import TrainerRules
from stepwatch.store.records import Excerpt
from stepwatch.store.rows import OTHER, PHASES, ROW, SLICE, RowFlag

_FIRST, _SLOWEST = 10, 16  # rows to keep: as many as a warm-up has, and enough to show the spikes
_AT_ONCE = 4  # slow rows in one tick, each of which costs a run of the rules
_CLEARLY_SLOWER = 1.02  # or a run that keeps slowing down would have every step kept
_MAX_WAITING_EVENTS, _MAX_EVENTS = 8192, 2048  # these bound memory, and one excerpt's size
_TOLERANCE = 0.01  # of the row, by which an excerpt may differ before it would mislead


class Excerpts:
    """Holds one thread's events until their row is final, and keeps the phases of chosen rows."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._events = b""  # whose rows are not final yet
        self._first_left = _FIRST
        self._slowest_ns = [0.0] * _SLOWEST  # a heap
        self._trains = False
        self.taken: list[Excerpt] = []

    def begin_stage(self) -> None:
        self._first_left, self._slowest_ns, self._trains = _FIRST, [0.0] * _SLOWEST, False

    def add(self, events: bytes, rows: bytes) -> None:
        """`rows` are those that became final with these events."""
        if rows:
            last_ns, *phase_ns, _, _, _ = ROW.unpack_from(rows, len(rows) - ROW.size)
            end_ns = last_ns + round(sum(phase_ns))
            starts = memoryview(rows).cast("q")[:: ROW.size // 8]
            chosen = list(self._chosen(rows, end_ns))
            needed_ns = starts[min(chosen, default=-1)]
            is_enough = events and EVENT.unpack_from(events)[0] < needed_ns
            self._events = events if is_enough else self._events + events
            for index in chosen:
                next_ns = starts[index + 1] if index + 1 < len(starts) else end_ns
                self._keep(rows[index * ROW.size : (index + 1) * ROW.size], next_ns)
            self._events = self._events[bisect_left(self._times(), last_ns) * EVENT.size :]
        else:
            self._events += events
        self._events = self._events[-_MAX_WAITING_EVENTS * EVENT.size :]

    def _times(self) -> memoryview:
        return memoryview(self._events).cast("q")[:: EVENT.size // 8]

    def _chosen(self, rows: bytes, end_ns: int) -> Iterator[int]:
        flags, first = memoryview(rows).cast("I")[ROW.size // 4 - 1 :: ROW.size // 4], 0
        while self._first_left and first < len(flags):
            self._trains |= bool(flags[first] & RowFlag.TRAINED)
            if not flags[first] & self._no_steps:
                self._first_left -= 1
                yield first
            first += 1
        self._trains = self._trains or any(each & RowFlag.TRAINED for each in set(flags))
        longest = core.longest_rows(rows, ROW.size, end_ns, first, self._no_steps, _AT_ONCE)
        for index, row_ns in longest:
            if row_ns <= self._slowest_ns[0]:
                return
            heapq.heapreplace(self._slowest_ns, row_ns * _CLEARLY_SLOWER)
            yield index

    @property
    def _no_steps(self) -> int:
        return RowFlag.LEAD | RowFlag.EVALUATION * self._trains

    def _keep(self, row: bytes, end_ns: int) -> None:
        core.make_way()
        start_ns, *phase_ns, _, _, flags = ROW.unpack(row)
        times = self._times()
        first, stop = bisect_left(times, start_ns), bisect_right(times, end_ns) + 1
        if end_ns <= start_ns or stop - first > _MAX_EVENTS:
            return
        events = self._events[first * EVENT.size : stop * EVENT.size]
        slices = _replayed(events, start_ns, end_ns, is_guided=bool(flags & RowFlag.GUIDED))
        found_ns = [0] * len(PHASES)
        for phase, ns in slices:
            found_ns[phase] += ns
        # Out of their context the rules may judge otherwise, and then the totals alone are right.
        error_ns = sum(map(abs, map(sub, found_ns, phase_ns)))
        shares_fetch = flags & RowFlag.GUIDED and flags & RowFlag.SHARED_FETCH
        if shares_fetch or error_ns <= _TOLERANCE * (end_ns - start_ns):
            packed = b"".join(SLICE.pack(*each) for each in slices)
            self.taken.append(Excerpt(self._thread, start_ns, packed))


def _replayed(events: bytes, start_ns: int, end_ns: int, is_guided: bool) -> list[tuple[int, int]]:
    """Each phase in turn, with its time. The rules place a probe between each two events."""
    guided = TrainerRules(start_ns, True) if is_guided else None
    segmenter = Segmenter(start_ns, lambda segment: None, lead=False)
    probes: list[Sample] = []
    now_ns = start_ns
    for event in [*EVENT.iter_unpack(events), None]:
        if (until_ns := min(event[0], end_ns) if event else end_ns) > now_ns:
            probes.append(probe := Sample(now_ns, until_ns - now_ns, 0, 0, 0, 0, 0))
            now_ns = until_ns
            if guided:
                probe.phase = guided.state[0]
            else:
                segmenter.place(probe)
        if event and guided:
            guided.feed(EVENT.pack(*event))
        elif event:
            segmenter.feed([event])
    segmenter.guess_gap_samples()
    return [
        (OTHER if phase is None else phase, round(sum(each.weight_ns for each in alike)))
        for phase, alike in itertools.groupby(probes, lambda each: each.phase)
    ]
