"""Writes to stderr without ever raising."""

import contextlib
import os
import sys
from collections.abc import Callable
from types import MethodDescriptorType
from typing import Any

from stepwatch.system.text import plain

is_own_thread: Callable[[], bool] = bool  # replaced once stepwatch can have threads


def write_stderr(text: str) -> None:
    """Write text without raising, and leave nothing buffered.

    A write that failed again at exit would change the exit status.
    """
    stream: Any = sys.stderr
    is_native = type(getattr(type(stream), "write", None)) is MethodDescriptorType
    # One that the script has written may be a window, or otherwise bound to its thread.
    if not is_native and is_own_thread():
        stream = sys.__stderr__
    with contextlib.suppress(Exception):
        if id(stream) != id(sys.__stderr__):
            stream.write(text)
            stream.flush()
            return
        stream.flush()
        unwritten = text.encode(stream.encoding, "backslashreplace")
        while unwritten:
            unwritten = unwritten[os.write(stream.fileno(), unwritten) :]


def say(message: str) -> None:
    write_stderr(f"stepwatch: {plain(message)}\n")
