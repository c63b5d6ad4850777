from collections.abc import Callable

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
def borrow_dump(register: Callable[[int], None], /) -> int:
    """`register` gives a signal to faulthandler. Return a new watch, which ends any earlier one."""

def dump_when_frozen(watch: int, descriptor: int, /) -> None:
    """Block without the GIL until `cancel_dump()`, and dump once each time the limit passes."""

def put_off_dump(seconds: int, /) -> None: ...
def cancel_dump() -> None: ...
