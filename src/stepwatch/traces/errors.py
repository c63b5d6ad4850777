"""What can be wrong with a trace file."""

from dataclasses import dataclass, field
from typing import Final

MAX_DEPTH: Final = 200  # of lists and objects. Real events reach 5
MAX_VALUE_BYTES: Final = 16_000_000  # of one event, or one entry of metadata


class Unreadable(Exception):
    """A file that can't be read as a trace.

    The message follows the file's name, and gives the cause and the fix.
    """


class NoTrace(Unreadable):
    """A file of another kind, as opposed to a trace that is broken."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"is {what}, not a torch.profiler trace. Name a file that export_chrome_trace() "
            "wrote, or a run folder"
        )


class BeyondLimit(Unreadable):
    """JSON that is so large or deep that reading on could exhaust the memory or the stack."""

    def __init__(self, what: str) -> None:
        super().__init__(f"holds {what}, which no real trace does. Check that it is a trace")


@dataclass
class Damage:
    """What was wrong with a file that could be read all the same."""

    repairs: set[str] = field(default_factory=set)
    repaired: int = 0  # events and entries of metadata
    skipped: int = 0  # stretches that are no JSON
    untimed: int = 0  # events with no usable time
    is_cut_short: bool = False
    lacks_events: bool = False  # the cut is in their list
    is_gzip_damaged: bool = False
    has_unread_end: bool = False


def too_deep() -> BeyondLimit:
    return BeyondLimit(f"JSON nested deeper than {MAX_DEPTH} levels")


def too_blank() -> BeyondLimit:
    return BeyondLimit(f"more than {MAX_VALUE_BYTES // 10**6} MB of white space in one place")


def too_large() -> BeyondLimit:
    return BeyondLimit(f"an event or other value larger than {MAX_VALUE_BYTES // 10**6} MB")
