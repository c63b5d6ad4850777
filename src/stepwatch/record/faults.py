"""A fault of ours warns once and switches that part off. Training goes on."""

import contextlib
import sys
from collections.abc import Callable, Iterator

_listener: Callable[[str], None] | None = None
_warned: set[str] = set()


def listen(listener: Callable[[str], None] | None) -> None:
    """Have `listener` told of each fault from now on, so that reports can mention it."""
    global _listener
    _listener = listener
    _warned.clear()


def warn(message: str) -> None:
    # Not `warnings.warn`: scripts turn warnings into errors, or hide them all.
    if message not in _warned and sys.stderr:
        _warned.add(message)
        with contextlib.suppress(Exception):
            print(f"stepwatch: warning: {message}", file=sys.stderr, flush=True)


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
