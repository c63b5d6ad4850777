"""Times a fixed piece of work, which says how fast this machine runs Python at the moment."""

import functools

from stepwatch.record.native.core import core

# Part of the run folder's format: other work would give readings that can't be compared. It is all
# in C and allocates nothing, so a debugger, tracemalloc or the state of the heap can't slow it.
_reference_work = functools.partial(max, bytes(1000))
_TRIES = 3  # the first meets cold caches, and any one may be interrupted


def time_reference_work() -> int | None:
    """In nanoseconds, or None if the clock is too coarse to tell."""
    times_ns = []
    for _ in range(_TRIES):
        start_ns = core.now_ns()
        _reference_work()
        times_ns.append(core.now_ns() - start_ns)
    return min(times_ns) or None
