"""One recording's samples that are waiting to be written."""

from collections import deque
from collections.abc import Iterator

from stepwatch.record.sample import Sample, pack_samples
from stepwatch.record.stack_table import StackTable
from stepwatch.store.records import Record, Samples
from stepwatch.store.samples import NO_PHASE, NO_THREAD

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
            yield Samples(packed)
