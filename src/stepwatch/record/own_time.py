"""Sets our own work apart from the script's."""

import contextlib
import gc
from collections.abc import Iterator
from itertools import repeat, starmap
from types import CellType

from stepwatch.record.native.core import core
from stepwatch.record.native.events import Event

# Python collects when enough more objects have been made than freed. What our work keeps, such as
# its modules, would bring that forward, and free the script's garbage. So as many of these go.
_spares: list[CellType] = []
_SPARES = 16_000  # of 56 bytes, which last for a census and a dozen searches
_MOST_IN_BACKGROUND = 200  # that one job of the collector's adds


def make_spares() -> None:
    """Call this at start-up, when one more collection changes nothing."""
    _spares.extend(starmap(CellType, repeat((), _SPARES - len(_spares))))


def give_back(count_before: int, *, is_background: bool = False) -> None:
    """Take what we have added off the collector's count."""
    added = gc.get_count()[0] - count_before
    if is_background:  # the script ran meanwhile, and half is kept for the training thread
        added = min(added, _MOST_IN_BACKGROUND, len(_spares) - _SPARES // 2)
    del _spares[max(0, len(_spares) - added) :]


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """What we allocate must set off no collection of the script's, now or later."""
    was_enabled, before = gc.isenabled(), gc.get_count()[0]
    try:
        gc.disable()
        yield
    finally:
        give_back(before)
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def stall() -> Iterator[None]:
    """Time that must not pass for a fetch or a forward pass."""
    try:
        core.mark(Event.STALL)
        with no_collection():
            yield
    finally:
        core.mark(Event.STALL_END)
