"""Our background threads, kept out of the script's way, and what they wait on.

No garbage collection starts while one of them is at work, since it would run the script's
finalizers there. So they wait only through `core.idle`, which lets collections start again.
"""

import contextlib
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from stepwatch.record import faults
from stepwatch.record.native.core import core
from stepwatch.system import stderr
from stepwatch.system.unpatched import thread, time

_Item = TypeVar("_Item")

_FOREVER = -1.0
# Below `signal`, which takes longer to name them all than a thread takes to start.
_set_mask = getattr(sys.modules["_signal"], "pthread_sigmask", None)
_CRASHES = {getattr(signal, x, 0) for x in ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")}
_SCRIPTS_SIGNALS = tuple(sys.modules["_signal"].valid_signals() - _CRASHES)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=core.forget_own_threads)


def start_thread(work: Callable[[], None], part: str, on_fault: Callable[[], object] = int) -> bool:
    """Run `work` on a new thread of ours. Return False if none can be had, as at shutdown.

    The thread is unknown to `threading`, since scripts join every thread that they find there.
    """

    def run() -> None:
        try:
            work()
        except Exception as error:
            on_fault()
            faults.report(part, error)

    with _signals_blocked():
        try:
            thread.start_new_thread(core.run_as_own, (run,))
        except RuntimeError as error:
            faults.pass_on_if_the_scripts(error)
            return False
    return True


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block signals while a thread starts, so that they only interrupt the script's threads."""
    if not _set_mask:
        yield
        return
    before = _set_mask(signal.SIG_BLOCK, ())
    try:
        _set_mask(signal.SIG_BLOCK, _SCRIPTS_SIGNALS)
        yield
    finally:
        _set_mask(signal.SIG_SETMASK, before)


def is_own_thread() -> bool:
    return thread.get_ident() in core.own_threads


stderr.is_own_thread = is_own_thread


def sleep(seconds: float) -> None:
    """Like `time.sleep`, and lets garbage collections start meanwhile."""
    core.idle(time.sleep, (seconds,))


class _Wakeup:
    """A lock by which any thread wakes one that waits."""

    def __init__(self) -> None:
        self._lock = thread.allocate_lock()
        self._lock.acquire()

    def notify(self) -> None:
        with contextlib.suppress(RuntimeError):  # nobody has woken since the last time
            self._lock.release()

    def wait(self, timeout_s: float | None) -> bool:
        seconds = _FOREVER if timeout_s is None else min(max(0, timeout_s), thread.TIMEOUT_MAX)
        return core.idle(self._lock.acquire, (True, seconds))


class ThreadEvent:
    """Like `threading.Event`, for one waiter."""

    def __init__(self) -> None:
        self._wakeup = _Wakeup()
        self.is_set = False

    def set(self) -> None:
        self.is_set = True
        self._wakeup.notify()

    def wait(self, timeout_s: float | None = None) -> bool:
        return self.is_set or self._wakeup.wait(timeout_s)


class Mailbox(Generic[_Item]):
    """Like `queue.SimpleQueue`, for one reader."""

    def __init__(self) -> None:
        self._wakeup, self._items = _Wakeup(), deque[_Item]()

    def __bool__(self) -> bool:
        return bool(self._items)

    def put(self, item: _Item) -> None:
        self._items.append(item)
        self._wakeup.notify()

    def wait(self, timeout_s: float | None = None) -> bool:
        """Return whether there is an item."""
        while not self._items:
            if not self._wakeup.wait(timeout_s):
                return False
        return True

    def get(self) -> _Item:
        self.wait()
        return self._items.popleft()
