"""Chooses the steps that are timed on the device, within a budget and alike on all ranks."""

import math
from collections import deque

_CHUNK = 4  # consecutive steps, since what one leaves undone is waited for in the next
_ALWAYS_TIMED = 16  # so that a short run is timed whole, and any run past its warm-up
_BATCHES_IN_A_STEP = 8  # after more with no step's end, the loop is evaluating
_BUDGET = 0.005  # of the loop's time
# After its first half minute, a run stores about two timed steps a second.
_YOUNG_NS, _LEAST_SPACING_NS = 30_000_000_000, 500_000_000


def is_chosen(chunk: int, level: int) -> bool:
    """One in each `2**level` chunks is. It is chosen at every lower level too.

    So ranks that can afford different levels still have the rarest one's steps in common. Each
    halving is as good as random, or it could fall in with a period of the script's.
    """
    return all((chunk >> bit ^ hash((bit, chunk >> bit + 1)) >> 16) & 1 for bit in range(level))


class DevicePace:
    """Whether the step in progress is timed, by its number and by what timing has cost."""

    def __init__(self) -> None:
        self.is_timing = True
        self.cost_ns = 0.0  # what timing has cost the current chunk
        self._other_batches = self._chunk = self._level = 0
        self._first_ns: int | None = None
        self._chunk_ns = 0
        self._costs_ns = deque[float](maxlen=2)  # the lower counts, so a one-off cost does not

    def start_step(self, time_ns: int, step: int) -> None:
        self._other_batches = 0
        self._choose(time_ns, step)

    def start_other_batch(self, time_ns: int) -> None:
        """One that begins no step. These are numbered apart, as only some ranks may validate."""
        self._other_batches += 1
        if self._other_batches >= _BATCHES_IN_A_STEP:
            self._choose(time_ns, self._other_batches)

    def _choose(self, time_ns: int, number: int) -> None:
        chunk = number // _CHUNK
        if self._first_ns is None:
            self._first_ns = self._chunk_ns = time_ns
        elif chunk != self._chunk:
            self._adjust(time_ns - self._chunk_ns, time_ns - self._first_ns)
            self._chunk_ns, self.cost_ns = time_ns, 0.0
        self._chunk = chunk
        self.is_timing = number < _ALWAYS_TIMED or is_chosen(chunk, self._level)

    def _adjust(self, chunk_ns: int, age_ns: int) -> None:
        if not self.is_timing:
            return
        self._costs_ns.append(self.cost_ns)
        spacing_ns = min(self._costs_ns) / _BUDGET
        if age_ns > _YOUNG_NS:
            spacing_ns = max(spacing_ns, _CHUNK * _LEAST_SPACING_NS)
        self._level = math.ceil(math.log2(max(1.0, spacing_ns / max(1, chunk_ns))))
