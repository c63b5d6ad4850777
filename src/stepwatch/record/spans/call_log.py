"""Chooses the single calls of spans that are written: the first ones, and those in excerpts."""

from bisect import bisect_left
from collections.abc import Iterator
from operator import itemgetter

from stepwatch.store.records import Excerpt, SpanCalls, storable
from stepwatch.store.rows import SLICE, SPAN_CALL

Call = tuple[int, int, int, str]  # start, end, thread and name

# Enough calls for a timeline of the start, and few enough for a run to stay small.
_FIRST, _FIRST_IN_A_WORKER = 2048, 256
_MAX_IN_AN_EXCERPT = 512  # the longest, so that one step of tiny spans can't fill the file
_MAX_WAITING = 8192  # beyond the latest batch of calls, which keeps memory flat
_SHORTEST_NS = 50_000  # after the first. Shorter ones come too fast to keep


class CallLog:
    """Holds spans' single calls until it is known whether their step is kept as an excerpt."""

    def __init__(self) -> None:
        self._seen = 0
        self._chosen: list[Call] = []
        self._waiting: list[Call] = []  # in the order that they ended

    @property
    def shortest_ns(self) -> int:
        return _SHORTEST_NS * (self._seen >= _FIRST)

    def add(self, calls: list[Call], in_worker: bool) -> None:
        room = max(0, (_FIRST_IN_A_WORKER if in_worker else _FIRST) - self._seen)
        self._seen += len(calls)
        self._chosen += calls[:room]
        del self._waiting[:-_MAX_WAITING]
        self._waiting += () if in_worker else calls[room:]

    def choose(self, excerpt: Excerpt) -> None:
        """Keep the longest calls that ended within an excerpt."""
        end_ns = excerpt.start_ns + sum(ns for _, ns in SLICE.iter_unpack(excerpt.packed))
        first, stop = (
            bisect_left(self._waiting, ns, key=itemgetter(1))
            for ns in (excerpt.start_ns, end_ns + 1)
        )
        longest = sorted(self._waiting[first:stop], key=lambda each: each[0] - each[1])
        self._chosen += longest[:_MAX_IN_AN_EXCERPT]
        del self._waiting[first:stop]

    def take(self) -> Iterator[SpanCalls]:
        chosen, self._chosen = self._chosen, []
        if chosen:
            names = {name: at for at, name in enumerate(dict.fromkeys(x[3] for x in chosen))}
            packed = b"".join(SPAN_CALL.pack(*x[:3], names[x[3]]) for x in chosen)
            yield SpanCalls(list(map(storable, names)), packed)
