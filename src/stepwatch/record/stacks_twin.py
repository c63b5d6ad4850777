"""native/stacks.c in Python. It can neither hurry the GIL nor see whether a thread runs."""

import gc
import sys
from array import array
from time import monotonic_ns, sleep
from types import CodeType, FrameType
from typing import Any

_MAX_DEPTH = 200


def find_interval(current_us: int, /) -> bool:
    return False


def usual_interval_s(seen_s: float, /) -> float:
    return seen_s


def wake_promptly() -> None:
    """Python has no way to ask for that."""


def wait_until(due_ns: int, thread_ids: tuple[int, ...], /) -> tuple[int, int]:
    sleep(max(0, due_ns - monotonic_ns()) / 1e9)
    return -1, max(0, monotonic_ns() - due_ns)


def read_stacks(
    codes: dict[int, tuple[CodeType, dict[str, Any]]], skipped: set[int], /
) -> dict[int, bytes | None]:
    # A collection in here could deadlock on the interpreter's list of threads.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        frames = sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()
    stacks = {ident: None if ident in skipped else _pack(frames[ident], codes) for ident in frames}
    frames.clear()  # our own frame is among them, and would make a cycle
    return stacks


def _pack(frame: FrameType | None, codes: dict[int, tuple[CodeType, dict[str, Any]]]) -> bytes:
    words = array("q")
    while frame and len(words) < 2 * _MAX_DEPTH:
        codes[id(frame.f_code)] = frame.f_code, frame.f_globals
        words.extend((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return words.tobytes()
