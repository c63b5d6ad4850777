"""Sets of moments, as sorted intervals that don't touch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

import numpy as np

from stepwatch.traces.columns import Ints

FOREVER: Final = 2**62 - 1  # beyond any time that the reader accepts


@dataclass(frozen=True, eq=False)
class Intervals:
    """A set of moments, with `|`, `&` and `-` as for sets. Times are nanoseconds."""

    start: Ints
    end: Ints

    @staticmethod
    def of(start: Ints, end: Ints, bridging_ns: int = 0) -> Intervals:
        """The union of any intervals. Gaps of up to `bridging_ns` are closed."""
        order = np.flatnonzero(end > start)
        order = order[np.argsort(start[order], kind="stable")]
        start, reach = start[order], np.maximum.accumulate(end[order])
        begins = np.ones(len(start) + 1, bool)
        begins[1:-1] = start[1:] > reach[:-1] + bridging_ns
        return Intervals(start[begins[:-1]], reach[begins[1:]])

    @staticmethod
    def between(start: int, end: int) -> Intervals:
        return Intervals.of(np.array([start], np.int64), np.array([end], np.int64))

    def __len__(self) -> int:
        return len(self.start)

    @property
    def ns(self) -> int:
        return int((self.end - self.start).sum())

    @property
    def seconds(self) -> float:
        return self.ns / 1e9

    def edges(self) -> Iterator[tuple[int, int]]:
        return zip(self.start.tolist(), self.end.tolist(), strict=True)

    def shifted(self, shift_ns: int) -> Intervals:
        return Intervals(self.start + shift_ns, self.end + shift_ns)

    def __or__(self, other: Intervals) -> Intervals:
        return Intervals.of(np.append(self.start, other.start), np.append(self.end, other.end))

    def __and__(self, other: Intervals) -> Intervals:
        first = np.searchsorted(other.end, self.start, "right")
        counts = np.searchsorted(other.start, self.end) - first
        mine = np.repeat(np.arange(len(self)), counts)
        theirs = np.arange(len(mine)) + (first - counts.cumsum() + counts)[mine]
        return Intervals(
            np.maximum(self.start[mine], other.start[theirs]),
            np.minimum(self.end[mine], other.end[theirs]),
        )

    def __sub__(self, other: Intervals) -> Intervals:
        return self & Intervals(np.append(-FOREVER, other.end), np.append(other.start, FOREVER))

    def holds(self, times: Ints) -> np.typing.NDArray[np.bool_]:
        begun = np.searchsorted(self.start, times, "right")
        return begun > np.searchsorted(self.end, times, "right")

    def ns_within(self, start: Ints, end: Ints) -> Ints:
        """How much of each given interval is in the set."""
        return self._ns_before(end) - self._ns_before(start)

    def _ns_before(self, times: Ints) -> Ints:
        ended = np.searchsorted(self.end, times, "right")
        whole = np.append(0, (self.end - self.start).cumsum())[ended]
        before: Ints = whole + np.maximum(0, times - np.append(self.start, FOREVER)[ended])
        return before

    def spread(self, count: int) -> Ints:
        """Moments at even distances through the set."""
        passed = (self.end - self.start).cumsum()
        offsets = ((np.arange(count) + 0.5) * (self.ns / count)).astype(np.int64)
        at = np.minimum(np.searchsorted(passed, offsets, "right"), len(self) - 1)
        moments: Ints = self.end[at] - (passed[at] - offsets)
        return moments


def starts_without_overlap(start: Ints, end: Ints) -> Ints:
    """The starts, moved later so that time in which several intervals run goes to the first."""
    order = np.argsort(start, kind="stable")
    moved = start.copy()
    reach = np.maximum.accumulate(end[order])[:-1]
    moved[order[1:]] = np.clip(reach, start[order[1:]], end[order[1:]])
    return moved


NEVER: Final = Intervals.between(0, 0)
