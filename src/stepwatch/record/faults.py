"""A fault of ours warns once and switches that part off. Training goes on."""

import contextlib
from collections.abc import Callable, Iterator

from stepwatch._stderr import write_stderr

_listener: Callable[[str], None] | None = None
_warned: set[str] = set()


def listen(listener: Callable[[str], None] | None) -> None:
    """Have `listener` told of each fault from now on, so that reports can mention it."""
    global _listener
    _listener = listener
    _warned.clear()


def warn(message: str) -> None:
    # Not `warnings.warn`: scripts turn warnings into errors, or hide them all.
    if message not in _warned:
        _warned.add(message)
        write_stderr(f"stepwatch: warning: {message}\n")


def report(part: str, error: Exception) -> None:
    message = f"{part} is switched off after an error ({type(error).__name__}: {error})."
    warn(f"{message} Training goes on.")
    if _listener:
        _listener(message[0].upper() + message[1:])


@contextlib.contextmanager
def contained(part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        report(part, error)
