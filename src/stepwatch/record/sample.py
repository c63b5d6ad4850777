"""One thread's stack at one moment, on its way to the run folder."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from operator import attrgetter

from stepwatch.store.samples import SAMPLE, SAMPLE_COLUMNS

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
