from collections.abc import Callable

def watch(number: int, /) -> None:
    """Note the signal when it comes, then do what was to be done.

    Where that was to end the process, first run the callback, for at most two seconds.
    """

def unwatch(number: int, /) -> None: ...
def reset(on_fatal: Callable[[], object], /) -> None: ...
def take_seen() -> int:
    """The last signal since the previous call, or 0."""

def is_dying() -> bool: ...
def die_if_due() -> None: ...
