"""How many collectives this rank has issued on the default process group, and the latest calls.

The count is the group's own sequence number, so it includes those that DDP makes in C++.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from stepwatch.record import faults
from stepwatch.record.sampling.code_facts import describe_function
from stepwatch.store.records import CollectiveCall, Function, Progress
from stepwatch.system.unpatched import getpid, thread

_PART = "counting collectives"
_COUNTING_BACKENDS = ("nccl", "gloo", "xccl")  # others may be the script's own code
_PASSES_CALLS_ON = ("distributed_c10d.py", "c10d_logger.py")
_MAX_CALLS = 64  # the latest, among which hung ranks' calls are compared
_MAX_FUNCTIONS = 4096  # that are cached, since each keeps its code alive


def _no_group() -> None:
    """Stands in for the weak reference while no group is watched."""


class Collectives:
    """This rank's count of collectives and its latest calls, by which a hang is judged."""

    def __init__(self) -> None:
        self._group: Callable[[], Any] = _no_group
        # Held while the collector has the group, so that it is never the last to let go of it.
        self._reading = thread.RLock()
        self._process = self._thread = 0
        self._count: int | None = None
        self._earlier = self._watched_from = 0
        self._calls: deque[tuple[int, str, Function | None, int]] = deque(maxlen=_MAX_CALLS)
        self._functions: dict[int, tuple[CodeType, Function]] = {}

    def watch(self, group: Any) -> None:
        """Follow a new default group, before torch drops the old. The count goes on from that."""
        if self._process != getpid():
            self.forget()
        with self._reading:
            self._read()
            self._group = _no_group
            if group is None or group.size() < 2 or group.name() not in _COUNTING_BACKENDS:
                return
            self._process, self._thread = getpid(), thread.get_ident()
            self._group, self._earlier = weakref.ref(group), self._count or 0
            self._calls.clear()
            self._read()
            self._watched_from = self._count or 0

    def forget(self) -> None:
        self._group, self._count, self._reading = _no_group, None, thread.RLock()
        self._process = 0

    @faults.guarded(_PART)
    def note_message(self, group: Any) -> None:
        """Stop counting at a send or receive, which gloo counts too and in which ranks differ."""
        if group is self._group():
            with self._reading:
                self._group, self._count = _no_group, None

    @faults.guarded(_PART)
    def note_call(self, group: Any, name: str) -> None:
        """Keep a collective call, unless it is another thread's, which have no fixed order."""
        if group is not self._group() or thread.get_ident() != self._thread:
            return
        frame: FrameType | None = sys._getframe(1)
        function = caller = None
        while frame and (function := self._describe(frame)).package:
            if not (caller or function.package == "stepwatch"):
                caller = None if function.file.endswith(_PASSES_CALLS_ON) else function
            frame = frame.f_back
        # Under `join()`, torch answers from Python the all-reduces that others make in C++.
        if not (name == "allreduce" and caller and caller.package == "torch"):
            number = self._earlier + group._get_sequence_number_for_group()
            place = (function, frame.f_lineno or 0) if frame else (None, 0)
            self._calls.append((number, name, *place))

    @faults.guarded(_PART)
    def progress(self, passes: int, *, with_calls: bool) -> Progress | None:
        """The record of how far this rank is, or None if it has had no group of its own."""
        if self._process != getpid():
            return None
        if self._reading.acquire(blocking=False):  # a signal may have stopped its holder
            try:
                self._read()
            finally:
                self._reading.release()
        if self._count is None or not with_calls:
            return Progress(self._count, passes)
        calls = [CollectiveCall(*each) for each in self._calls.copy()]
        is_full = len(calls) == _MAX_CALLS
        return Progress(
            self._count, passes, calls[0].number + 1 if is_full else self._watched_from, calls
        )

    def _read(self) -> None:
        if (group := self._group()) is not None:
            self._count = self._earlier + group._get_sequence_number_for_group()

    def _describe(self, frame: FrameType) -> Function:
        code = frame.f_code
        if not (known := self._functions.get(id(code))):
            if len(self._functions) >= _MAX_FUNCTIONS:
                self._functions.clear()
            known = self._functions[id(code)] = code, describe_function(code, frame.f_globals)
        return known[1]


collectives = Collectives()
