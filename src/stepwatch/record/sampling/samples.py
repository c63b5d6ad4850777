"""One thread's stack at one moment, on its way to the run folder."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from operator import attrgetter

from stepwatch.record.sampling.stack_table import StackTable
from stepwatch.store.records import Record, SampleRows
from stepwatch.store.samples import NO_PHASE, NO_THREAD, SAMPLE, SAMPLE_COLUMNS

# Its time and weight; its thread's ident, packed stack and number; its span's id; and its state.
RawSample = tuple[int, float, int, bytes, int, int, int]


@dataclass(slots=True)
class Sample:
    time_ns: int
    weight_ns: float
    stack: int
    thread: int
    thread_name: int
    span: int
    state: int
    phase: int | None = None  # known once the rules have seen what follows

    def copy(self) -> "Sample":
        return Sample(
            self.time_ns,
            self.weight_ns,
            self.stack,
            self.thread,
            self.thread_name,
            self.span,
            self.state,
        )


_stored_fields = attrgetter(*(name for name, _ in SAMPLE_COLUMNS))


def pack_samples(samples: Iterable[Sample]) -> Iterator[bytes]:
    return starmap(SAMPLE.pack, map(_stored_fields, samples))


def samples_before(
    unplaced: deque[Sample], events: bytes | memoryview
) -> Iterator[tuple[int, Sample]]:
    """Take those before the last event, each with the index of the event that follows it."""
    times, index = memoryview(events).cast("q")[::3], 0
    while unplaced and times and unplaced[0].time_ns < times[-1]:
        sample = unplaced.popleft()
        index = bisect_right(times, sample.time_ns, index)
        yield index, sample


_MAX_WAITING = 16384  # in a process that has written nothing yet


class SampleLog:
    """A loop's samples are kept one by one. Those of other threads are merged over an interval."""

    def __init__(self) -> None:
        self.table: StackTable | None = None
        self._single: deque[bytes] = deque(maxlen=_MAX_WAITING)
        self._merged: dict[tuple[int, int, int, int], Sample] = {}
        self._sent = (0, 0, 0)

    def add_single(self, samples: list[Sample]) -> None:
        self._single.extend(pack_samples(samples))

    def merge(self, sample: Sample) -> None:
        key = sample.stack, sample.thread_name, sample.span, sample.state
        if merged := self._merged.get(key):
            merged.time_ns = sample.time_ns
            merged.weight_ns += sample.weight_ns
        elif len(self._merged) < _MAX_WAITING:
            merged = self._merged[key] = sample.copy()
            merged.thread, merged.phase = NO_THREAD, NO_PHASE

    def take(self, *, merged_too: bool) -> Iterator[Record]:
        packed = b"".join(self._single)
        self._single.clear()
        if merged_too:
            packed += b"".join(pack_samples(self._merged.values()))
            self._merged = {}
        if packed and self.table:
            stacks, self._sent = self.table.since(self._sent)
            if stacks:
                yield stacks
            yield SampleRows(packed)
