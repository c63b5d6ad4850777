"""native/collections.h in Python. A thread can be preempted here, so a collection may slip by."""

import gc
from collections.abc import Callable
from typing import Any

from stepwatch.system.unpatched import thread

_OUT_OF_REACH = 2_147_483_047  # a value that no script would choose
_get, _set = gc.get_threshold, gc.set_threshold  # under names that our own wrappers leave alone

own_threads: set[int] = set()

_at_work: set[int] = set()
_usual = _get()
_lock = thread.RLock()


def _fit_thresholds(raised: bool) -> None:
    global _usual
    with _lock:
        if (found := _get())[0] != _OUT_OF_REACH:
            _usual = found
        if raised:
            _set(_OUT_OF_REACH, _OUT_OF_REACH, _OUT_OF_REACH)
        else:
            _set(*_usual)


def _set_at_work(is_at_work: bool) -> None:
    with _lock:
        if (ident := thread.get_ident()) in own_threads:
            (_at_work.add if is_at_work else _at_work.discard)(ident)
            _fit_thresholds(bool(_at_work))


def run_as_own(work: Callable[[], object], /) -> None:
    own_threads.add(thread.get_ident())
    try:
        _set_at_work(True)
        work()
    finally:
        _set_at_work(False)
        own_threads.discard(thread.get_ident())


def idle(wait: Callable[..., Any], args: tuple[Any, ...], /) -> Any:
    try:
        _set_at_work(False)
        return wait(*args)
    finally:
        _set_at_work(True)


def with_usual_thresholds(function: Callable[..., Any], args: tuple[Any, ...], /) -> Any:
    with _lock:
        try:
            _fit_thresholds(False)
            return function(*args)
        finally:
            _fit_thresholds(bool(_at_work))


def collect_if_due() -> None:
    if _at_work and thread.get_ident() not in own_threads:
        with_usual_thresholds(set, ())  # sets have no free list, so this one counts


def collect_soon() -> None:
    """Python has no way to ask the main thread for that."""


def is_any_at_work() -> bool:
    return bool(_at_work)


def forget_own_threads() -> None:
    global _lock
    _lock = thread.RLock()  # the old one may be held for ever
    own_threads.clear()
    _at_work.clear()
    _fit_thresholds(False)
