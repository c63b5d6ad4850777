import contextlib
import os
import sys
from typing import Any


def write_stderr(text: str) -> None:
    """Never raise, and leave nothing buffered: failing again at exit would change the status."""
    stream: Any = sys.stderr
    with contextlib.suppress(Exception):
        if id(stream) != id(sys.__stderr__):
            stream.write(text)
            stream.flush()
            return
        stream.flush()
        unwritten = text.encode(stream.encoding, "backslashreplace")
        while unwritten:
            unwritten = unwritten[os.write(stream.fileno(), unwritten) :]
