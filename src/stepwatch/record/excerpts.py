"""Keeps the order of phases in a thread's first and slowest rows, which hold only totals."""

import heapq
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import sub

from stepwatch.record.core import core
from stepwatch.record.events import EVENT
from stepwatch.record.guided import GuidedRules
from stepwatch.record.sample import Sample
from stepwatch.record.segmenter import Segmenter
from stepwatch.store.records import Excerpt
from stepwatch.store.rows import OTHER, PHASES, ROW, SLICE, Flag

_FIRST, _SLOWEST, _AT_ONCE = 10, 16, 4
_CLEARLY_SLOWER = 1.02  # or a run that keeps slowing down would have every step kept
_MAX_WAITING_EVENTS, _MAX_EVENTS = 8192, 2048
_TOLERANCE = 0.01  # of the row


class Excerpts:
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
        self._events += events
        if rows:
            starts = memoryview(rows).cast("q")[:: ROW.size // 8].tolist()
            _, *last_ns, _, _, _ = ROW.unpack_from(rows, len(rows) - ROW.size)
            ends = [*starts[1:], starts[-1] + round(sum(last_ns))]
            for index in self._chosen(rows, list(map(sub, ends, starts))):
                self._keep(rows[index * ROW.size :][: ROW.size], ends[index])
            self._events = self._events[bisect_left(self._times(), starts[-1]) * EVENT.size :]
        self._events = self._events[-_MAX_WAITING_EVENTS * EVENT.size :]

    def _times(self) -> memoryview:
        return memoryview(self._events).cast("q")[:: EVENT.size // 8]

    def _chosen(self, rows: bytes, row_ns: list[int]) -> Iterator[int]:
        def is_step(index: int) -> bool:
            flags = ROW.unpack_from(rows, index * ROW.size)[-1]
            self._trains |= bool(flags & Flag.TRAINED)
            return not flags & (Flag.LEAD | Flag.EVALUATION * self._trains)

        first = 0
        while self._first_left and first < len(row_ns):
            if is_step(first):
                self._first_left -= 1
                yield first
            first += 1
        is_slower = map(int(self._slowest_ns[0]).__lt__, row_ns[first:])
        slower = itertools.compress(itertools.count(first), is_slower)
        longest = sorted(slower, key=row_ns.__getitem__, reverse=True)
        for index in itertools.islice(filter(is_step, longest), _AT_ONCE):
            if row_ns[index] > self._slowest_ns[0]:
                heapq.heapreplace(self._slowest_ns, row_ns[index] * _CLEARLY_SLOWER)
                yield index

    def _keep(self, row: bytes, end_ns: int) -> None:
        core.make_way()
        start_ns, *phase_ns, _, _, flags = ROW.unpack(row)
        times = self._times()
        first, stop = bisect_left(times, start_ns), bisect_right(times, end_ns) + 1
        if end_ns <= start_ns or stop - first > _MAX_EVENTS:
            return
        events = self._events[first * EVENT.size : stop * EVENT.size]
        slices = _replayed(events, start_ns, end_ns, is_guided=bool(flags & Flag.GUIDED))
        found_ns = [0] * len(PHASES)
        for phase, ns in slices:
            found_ns[phase] += ns
        # Out of their context the rules may judge otherwise, and then the totals alone are right.
        error_ns = sum(map(abs, map(sub, found_ns, phase_ns)))
        shares_fetch = flags & Flag.GUIDED and flags & Flag.SHARED_FETCH
        if shares_fetch or error_ns <= _TOLERANCE * (end_ns - start_ns):
            packed = b"".join(SLICE.pack(*each) for each in slices)
            self.taken.append(Excerpt(self._thread, start_ns, packed))


def _replayed(events: bytes, start_ns: int, end_ns: int, is_guided: bool) -> list[tuple[int, int]]:
    """Each phase in turn, with its time. The rules place a probe between each two events."""
    guided, segmenter = GuidedRules(start_ns, True), Segmenter(start_ns, _ignore, lead=False)
    probes: list[Sample] = []
    now_ns = start_ns
    for event in [*EVENT.iter_unpack(events), None]:
        if (until_ns := min(event[0], end_ns) if event else end_ns) > now_ns:
            probes.append(probe := Sample(now_ns, until_ns - now_ns, 0, 0, 0, 0, 0))
            now_ns = until_ns
            if is_guided:
                probe.phase = guided.state[0]
            else:
                segmenter.place(probe)
        if event and is_guided:
            guided.feed(EVENT.pack(*event))
        elif event:
            segmenter.feed([event])
    segmenter.guess_gap_samples()
    return [
        (OTHER if phase is None else phase, round(sum(each.weight_ns for each in alike)))
        for phase, alike in itertools.groupby(probes, lambda each: each.phase)
    ]


def _ignore(segment: object) -> None:
    pass
