"""Stack samples, and the log in which they wait to be written."""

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

_MAX_WAITING = 16384  # so that memory stays flat in a process that has written nothing yet

_stored_fields = attrgetter(*(name for name, _ in SAMPLE_COLUMNS))
_all_but_phase = attrgetter(
    "time_ns", "weight_ns", "stack", "thread", "thread_name", "span", "state"
)


@dataclass(slots=True)
class Sample:
    """One thread's stack at one moment. Its stack and names are numbers in the `StackTable`."""

    time_ns: int
    weight_ns: float
    stack: int
    thread: int
    thread_name: int
    span: int
    state: int
    phase: int | None = None  # known once the rules have seen what follows

    def copy(self) -> "Sample":
        """The same sample, with no phase yet."""
        return Sample(*_all_but_phase(self))


def pack_samples(samples: Iterable[Sample]) -> Iterator[bytes]:
    return starmap(SAMPLE.pack, map(_stored_fields, samples))


def samples_before(
    unplaced: deque[Sample], events: bytes | memoryview
) -> Iterator[tuple[int, Sample]]:
    """Remove the samples before the last event, and give each with the next event's index."""
    times, index = memoryview(events).cast("q")[::3], 0
    while unplaced and times and unplaced[0].time_ns < times[-1]:
        sample = unplaced.popleft()
        index = bisect_right(times, sample.time_ns, index)
        yield index, sample


class SampleLog:
    """One recording's unwritten samples: a loop's one by one, and other threads' merged."""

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
