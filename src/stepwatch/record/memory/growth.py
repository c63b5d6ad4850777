"""Follows the level of memory, and says when it is worth storing, and worth a closer look."""

from stepwatch.store.memory_records import MemoryLevel

_FIRST_SEARCH_BYTES = 48e6  # so that a leak has had two when it is large enough to report
_LEAST_RISES = 3  # one or two are a buffer, or the first validation
_STANDSTILL = 3  # readings with no rise
_FURTHER, _FURTHER_IF_KNOWN = 1.4, 2.5  # times the growth at one search, at which the next is due
_LEAST_RISE_BYTES, _LEAST_RISE = 2e6, 0.02  # and the second is of the growth so far
_SHARE_OF_AGE, _LONGEST_NS = 1 / 50, 300 * 10**9  # between stored levels that are no higher
_NEW_HIGH_BYTES, _NEW_HIGH = 4e6, 0.03  # the second is of the highest's rise over the first


class Staircase:
    """The rises of one memory that have never been given back. Their number stays small."""

    def __init__(self, least_rises: int = _LEAST_RISES, *, is_recent: bool = False) -> None:
        """A recent one begins anew after a standstill, so that a full cache hides no leak."""
        self._stairs: list[int] = []
        self._least_rises, self._is_recent = least_rises, is_recent
        self._searched, self._further, self._flat = 0, _FURTHER, 0

    @property
    def grown_bytes(self) -> int:
        return self._stairs[-1] - self._stairs[0] if self._stairs else 0

    @property
    def since_search_bytes(self) -> int:
        return max(0, self.grown_bytes - self._searched)

    def add(self, size_bytes: int) -> None:
        stairs = self._stairs
        while stairs and stairs[-1] > size_bytes:
            stairs.pop()
        least = max(_LEAST_RISE_BYTES, _LEAST_RISE * self.grown_bytes)
        if not stairs or size_bytes - stairs[-1] >= least:
            stairs.append(size_bytes)
            self._flat = 0
        self._flat += 1
        if self._is_recent and self._flat > _STANDSTILL:
            self._stairs, self._searched = stairs[-1:], 0

    def begin_again(self) -> None:
        """It must still outgrow its last search to want another."""
        self._stairs = []

    def wants_search(self) -> bool:
        least = max(_FIRST_SEARCH_BYTES, self._further * self._searched)
        return len(self._stairs) > self._least_rises and self.grown_bytes >= least

    def note_search(self, *, has_explained: bool = False) -> None:
        self._further = _FURTHER_IF_KNOWN if has_explained else _FURTHER
        self._searched = max(self._searched, self.grown_bytes)


class LevelLog:
    """Keeps each new high with the level before it, and the lowest of each stretch between."""

    def __init__(self) -> None:
        self._first: MemoryLevel | None = None
        self._unstored: MemoryLevel | None = None
        self._lowest: MemoryLevel | None = None
        self._highest, self._stored_ns = (0, 0), 0

    def add(self, level: MemoryLevel) -> list[MemoryLevel]:
        """Return those to store."""
        first = self._first = self._first or level
        sizes, firsts = _sizes(level), _sizes(first)
        is_high = any(
            size - highest >= max(_NEW_HIGH_BYTES, _NEW_HIGH * (highest - start))
            for size, highest, start in zip(sizes, self._highest, firsts, strict=True)
        )
        interval_ns = min(_LONGEST_NS, (level.time_ns - first.time_ns) * _SHARE_OF_AGE)
        self._lowest = min(self._lowest or level, level, key=lambda each: sum(_sizes(each)))
        if is_high:
            self._highest = max(sizes[0], self._highest[0]), max(sizes[1], self._highest[1])
            due = [self._lowest, self._unstored, level]
        elif level.time_ns - self._stored_ns >= interval_ns:
            due = [self._lowest]
        else:
            self._unstored = level
            return []
        self._lowest = self._unstored = None
        self._stored_ns = level.time_ns
        return sorted(set(filter(None, due)), key=lambda each: each.time_ns)


def _sizes(level: MemoryLevel) -> tuple[int, int]:
    return level.host_bytes, level.device_bytes
