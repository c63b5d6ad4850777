import contextlib
import os
import sys
from typing import Any


def write_stderr(text: str) -> None:
    """Never raise, and leave nothing buffered: failing again at exit would change the status."""
    threads = sys.modules.get("stepwatch.record.threads")
    # What the script has put in its place may be a window, or otherwise bound to its thread.
    stream: Any = sys.__stderr__ if threads and threads.is_own_thread() else sys.stderr
    with contextlib.suppress(Exception):
        if id(stream) != id(sys.__stderr__):
            stream.write(text)
            stream.flush()
            return
        stream.flush()
        unwritten = text.encode(stream.encoding, "backslashreplace")
        while unwritten:
            unwritten = unwritten[os.write(stream.fileno(), unwritten) :]
