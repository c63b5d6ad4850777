"""native/stacks.c in Python. It can neither hurry the GIL nor see whether a thread runs."""

import gc
import sys
from array import array
from types import CodeType, FrameType, ModuleType
from typing import Any

from stepwatch.record.stored import stored
from stepwatch.record.unpatched import time

_MAX_DEPTH = 200


def find_interval(current_us: int, /) -> bool:
    return False


def usual_interval_s(seen_s: float, /) -> float:
    return seen_s


def wake_promptly() -> None:
    """Python has no way to ask for that."""


def wait_until(due_ns: int, thread_ids: tuple[int, ...], /) -> tuple[int, int]:
    time.sleep(max(0, due_ns - time.monotonic_ns()) / 1e9)
    return -1, max(0, time.monotonic_ns() - due_ns)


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
        if id(frame.f_code) not in codes:
            codes[id(frame.f_code)] = frame.f_code, _lasting(frame.f_globals)
        words.extend((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return words.tobytes()


def _lasting(names: dict[str, Any]) -> dict[str, Any]:
    name = dict.get(names, "__name__")
    if type(name) is str and stored(sys.modules.get(name)) is names:
        return names
    items = list(dict.items(names))
    return {key: value for key, value in items if issubclass(type(value), str | ModuleType)}
