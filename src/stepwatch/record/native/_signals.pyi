from collections.abc import Callable

def watch(number: int, was_replaced: bool, /) -> None:
    """Note the signal when it comes, then do what was to be done.

    `was_replaced` says that the current handler is new, and so does not lead back to ours.
    """

def unwatch(number: int, /) -> None: ...
def delay_death() -> int:
    """Have a fatal signal wait for `die_if_due()`. Return a turn, or 0 if that can't be done.

    It waits half a second for `wait_for_death()` to get the GIL, and two seconds in all.
    """

def allow_death() -> None: ...
def wait_for_death(turn: int, own_threads: set[int], /) -> bool:
    """Block until a fatal signal, and stop all other threads. False if the turn ends first."""

def take_seen() -> int:
    """The last signal since the previous call, or 0."""

def die_if_due() -> None: ...
def report_to(name: str, /) -> None:
    """Have this process's end told to the watcher on that abstract socket. It needs glibc."""

def report_exit(status: int, /) -> None:
    """Before `os._exit()`, which calls no exit handler."""

def expect_interrupt() -> None:
    """Python is about to end itself with SIGINT, after a KeyboardInterrupt."""

def borrow_dump(register: Callable[[int], None], /) -> int:
    """`register` gives a signal to faulthandler. Return a new watch, which ends any earlier one."""

def dump_when_frozen(watch: int, descriptor: int, /) -> None:
    """Block without the GIL until `cancel_dump()`, and dump once each time the limit passes."""

def put_off_dump(seconds: int, /) -> None: ...
def cancel_dump() -> None: ...
