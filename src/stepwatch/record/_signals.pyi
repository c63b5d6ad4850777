def watch(number: int, was_replaced: bool, /) -> None:
    """Note the signal when it comes, then do what was to be done.

    `was_replaced` says that the current handler is new, and so does not lead back to ours.
    """

def unwatch(number: int, /) -> None: ...
def delay_death(wanted: bool, /) -> None:
    """Have a fatal signal stop the script, and wait up to two seconds for `die_if_due()`."""

def take_seen() -> int:
    """The last signal since the previous call, or 0."""

def is_dying() -> bool: ...
def die_if_due() -> None: ...
