"""One-line messages on stderr."""

import contextlib
import sys


def say(message: str) -> None:
    from stepwatch.render.text import plain

    if sys.stderr:
        with contextlib.suppress(OSError, ValueError):
            print(f"stepwatch: {plain(message)}", file=sys.stderr, flush=True)
