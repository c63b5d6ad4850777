"""Marks our functions that can run inside `torch.compile`, which would compile them too."""

from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

_marked: dict[CodeType, bool] = {}
_exempt: Callable[[CodeType, bool], None] | None = None


def uncompiled(function: _Function) -> _Function:
    """Neither this function nor anything it calls is compiled."""
    return _mark(function, callees_too=True)


def uncompiled_wrapper(function: _Function) -> _Function:
    """This function is not compiled on its own, but the user's code that it calls still is."""
    return _mark(function, callees_too=False)


def _mark(function: _Function, *, callees_too: bool) -> _Function:
    _marked[function.__code__] = callees_too
    if _exempt:
        _exempt(function.__code__, callees_too)
    return function


def exempt_with(exempt: Callable[[CodeType, bool], None]) -> None:
    """Apply `exempt(code, callees_too)` to every marked function, now and later."""
    global _exempt
    _exempt = exempt
    for code, callees_too in list(_marked.items()):
        exempt(code, callees_too)
