"""What native/stacks.c does with the GIL, in Python."""

import gc
import sys
from array import array
from types import CodeType, FrameType, ModuleType
from typing import Any

from stepwatch.system.attributes import stored

_MAX_DEPTH = 200


def wake_promptly() -> None:
    """Python has no way to ask for that."""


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
