"""Where each version of Python keeps its threads' frames, on a 64-bit machine."""

import sys
from typing import Final, NamedTuple

_NO: Final = -1  # for a field that this version lacks


class FrameLayout(NamedTuple):
    """The offsets in bytes of the fields that the sampler reads, named as in Python's headers."""

    # Of PyThreadState
    thread_id: int
    native_thread_id: int
    status: int  # `_status`, which says whether it has the GIL
    frame: int  # `frame`, `cframe` or `current_frame`
    datastack_top: int
    # Of _PyCFrame
    current_frame: int
    # Of _PyInterpreterFrame, or in Python 3.10 of PyFrameObject
    previous: int
    code: int
    function: int
    globals: int
    instruction: int  # `f_lasti`, `prev_instr` or `instr_ptr`
    owner: int
    localsplus: int
    # Of PyCodeObject
    co_stacksize: int
    co_nlocalsplus: int
    co_code_adaptive: int


_LAYOUTS: Final = {
    (3, 10): FrameLayout(176, _NO, _NO, 24, _NO, _NO, 24, 32, _NO, 48, 96, _NO, _NO, _NO, _NO, _NO),
    (3, 11): FrameLayout(152, 160, _NO, 56, 304, 8, 48, 32, 0, 8, 56, 69, 72, 68, 76, 184),
    (3, 12): FrameLayout(136, 144, 24, 56, 240, 0, 8, 0, 16, 24, 56, 70, 72, 64, 72, 192),
    (3, 13): FrameLayout(152, 160, 32, 72, 240, _NO, 8, 0, 16, 24, 56, 70, 72, 64, 72, 200),
    (3, 14): FrameLayout(152, 160, 32, 72, 240, _NO, 8, 0, 16, 24, 56, 74, 80, 64, 72, 208),
}


def known_layout() -> FrameLayout | None:
    """This Python's layout, which is still to be checked on real frames, as a build may differ."""
    return _LAYOUTS.get(sys.version_info[:2])
