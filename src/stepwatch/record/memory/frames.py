"""Reads a frame's variables, and leaves the frame as it was.

Before Python 3.13, `f_locals` copies them into a dict that the frame keeps. That would hold a batch
and its graph for as long as the function runs, and change what an earlier `locals()` gave.
"""

import functools
import sys
from types import CellType, FrameType
from typing import Any

from stepwatch.record.sampling.code_facts import package_of_file
from stepwatch.system.unpatched import thread

_WORD = 8
_INTERPRETER_FRAME, _VARIABLES = 24, 72  # offsets in Python 3.11 and 3.12
_CO_OPTIMIZED = 1


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Those of a function on this thread's stack, or in a traceback of this thread's."""
    if not frame.f_code.co_flags & _CO_OPTIMIZED:  # a module's are its globals
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    return _read(frame) if _has_known_layout() else {}


def _addresses(frame: FrameType, count: int) -> list[int | None]:
    ctypes = sys.modules["ctypes"]  # torch has imported it
    if sys.version_info >= (3, 11):
        start = ctypes.c_void_p.from_address(id(frame) + _INTERPRETER_FRAME).value + _VARIABLES
    else:
        start = id(frame) + FrameType.__basicsize__ - _WORD
    return list((ctypes.c_void_p * count).from_address(start))


def _read(frame: FrameType) -> dict[str, Any]:
    ctypes, code = sys.modules["ctypes"], frame.f_code
    cells = (*code.co_cellvars, *code.co_freevars)
    names = [*code.co_varnames, *cells]
    if sys.version_info >= (3, 11):  # where an argument that is a cell has one slot
        names = list(dict.fromkeys(names))
    found = {}
    for name, address in zip(names, _addresses(frame, len(names)), strict=True):
        value = ctypes.cast(address, ctypes.py_object).value if address else None
        if name in cells and type(value) is CellType:
            value = contents_of(value)
        if value is not None:
            found[name] = value
    return found


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return None


@functools.cache
def _has_known_layout() -> bool:
    def probe(first: object, second: object) -> bool:
        return _addresses(sys._getframe(), 2) == [id(first), id(second)]

    is_usual = sys.implementation.name == "cpython" and object.__basicsize__ == 2 * _WORD
    return is_usual and probe(object(), object())


def callers(frame: FrameType | None) -> list[FrameType]:
    """A frame and those that called it, the outermost first, without any of ours."""
    frames = []
    while frame:
        if package_of_frame(frame) != "stepwatch":
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def package_of_frame(frame: FrameType) -> str:
    return package_of_file(frame.f_code.co_filename, frame.f_globals)


def not_running_elsewhere(frames: list[FrameType]) -> list[FrameType]:
    """A traceback may lead into a thread that goes on, and frees its variables as we read them."""
    others = [each for key, each in sys._current_frames().items() if key != thread.get_ident()]
    running = {id(frame) for each in others for frame in callers(each)}
    return [each for each in frames if id(each) not in running]
