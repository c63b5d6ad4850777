"""The guards around our code: a fault warns once and switches that part off. Training goes on."""

import contextlib
import functools
import signal
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from stepwatch.record.native.uncompiled import uncompiled
from stepwatch.system.stderr import write_stderr

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_listener: Callable[[str], None] | None = None
_warned: set[str] = set()
_off: set[str] = set()


def listen(listener: Callable[[str], None] | None) -> None:
    """Have `listener` told of each fault from now on, so that reports can mention it."""
    global _listener
    _listener = listener
    _warned.clear()
    _off.clear()


def warn(message: str) -> None:
    """Print a warning to stderr, once."""
    # Not `warnings.warn`: scripts turn warnings into errors, or hide them all.
    if message not in _warned:
        _warned.add(message)
        write_stderr(f"stepwatch: warning: {message}\n")


def note(message: str) -> None:
    """Warn once, and have the report say it too."""
    if _listener and message not in _warned:
        _listener(message)
    warn(message)


def report(part: str, error: Exception) -> None:
    """Warn that a part is switched off. An error that is the script's own is raised again."""
    pass_on_if_the_scripts(error)
    message = f"{part} is switched off after an error ({type(error).__name__}: {error})."
    warn(f"{message} Training goes on.")
    if _listener:
        _listener(message[0].upper() + message[1:])


def pass_on_if_the_scripts(error: Exception) -> None:
    """Raise an error again if one of the script's signal handlers raised it, as for a timeout.

    Python runs a handler wherever the main thread is, which may be inside our code.
    """
    codes = set()
    for handler in map(signal.getsignal, signal.valid_signals()):
        function = getattr(handler, "func", handler)  # of a partial
        codes |= {getattr(x, "__code__", None) for x in (function, type(function).__call__)}
    link = error.__traceback__
    while link and link.tb_frame.f_code not in codes:
        link = link.tb_next
    if link:
        raise error


@uncompiled
def hide_this_frame(error: BaseException) -> None:
    """Take a wrapper's frame out of a traceback, before a bare `raise`. It needs Python 3.11."""
    if error.__traceback__:
        error.__traceback__ = error.__traceback__.tb_next


@contextlib.contextmanager
def contained(part: str) -> Iterator[None]:
    """Report an exception in the block as a fault of that part, and go on after the block."""
    try:
        yield
    except Exception as error:
        report(part, error)


@contextlib.contextmanager
def skipped_in_a_shortage() -> Iterator[None]:
    """Leave the block when stack, memory or descriptors run out, which the script may survive."""
    try:
        yield
    except (RecursionError, MemoryError, OSError) as error:
        pass_on_if_the_scripts(error)


def guarded(
    part: str,
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result | None]]:
    """Decorate a hook so that after a fault it, and the part's other hooks, only return None."""

    def decorate(hook: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result | None]:
        @functools.wraps(hook)
        @uncompiled
        def guard(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
            try:
                return None if part in _off else hook(*args, **kwargs)
            except Exception as error:
                report(part, error)
                _off.add(part)
                return None

        return guard

    return decorate
