"""Exact profiles of chosen spans, by cProfile.

One profiler runs for as long as any chosen span is open on a thread, and a span's share is the
difference between two snapshots. Pausing a parent's profiler for a child would lose its open calls.
"""

import cProfile
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from stepwatch.record import faults
from stepwatch.record.spans.profile_files import CallCounts
from stepwatch.system import unpatched

_MAX_UNFOLDED = 64  # pairs of snapshots, beyond which the script's thread adds them up itself
_MONITORED_EVENTS = (
    *("PY_START", "PY_RESUME", "PY_THROW", "PY_RETURN", "PY_YIELD", "PY_UNWIND"),
    *("CALL", "C_RETURN", "C_RAISE"),
)

_Snapshot = list[Any]


class _ThreadProfile:
    """One thread's cProfile, and the chosen spans that are open on it."""

    def __init__(self) -> None:
        self.profile = cProfile.Profile()
        self.open: list[tuple[str, _Snapshot | None, float]] = []  # None within the same name


class FunctionProfiles:
    """Runs cProfile on each thread that is in a chosen span, and adds up each span's calls."""

    def __init__(self, add_note: Callable[[str], None]) -> None:
        self._add_note = add_note
        self._threads: dict[int, _ThreadProfile] = {}
        self._ended: deque[tuple[str, _Snapshot, _Snapshot, float]] = deque()
        self._counts: dict[str, CallCounts] = {}
        self._lock = unpatched.thread.RLock()
        self._skipped: set[str] = set()

    def enter(self, name: str) -> None:
        ident = unpatched.thread.get_ident()
        if thread := self._threads.get(ident):
            is_outermost = name not in [each[0] for each in thread.open]
            before = thread.profile.getstats() if is_outermost else None
            thread.open.append((name, before, unpatched.time.perf_counter()))
            return
        thread = _ThreadProfile()
        thread.open.append((name, [], unpatched.time.perf_counter()))
        try:  # not `faults.contained`, whose own end would be profiled
            is_enabled = enable_on_this_thread(thread.profile, clear=True)
        except Exception:
            is_enabled = False
        if is_enabled:
            self._threads[ident] = thread
            # A snapshot lacks functions that never returned, and we take out what ours call.
            self.enter(name)
            self.exit(name)
        elif name not in self._skipped:
            self._skipped.add(name)
            self._add_note(
                f"Some calls of the span {name!r} are not in its function profile, because "
                "another profiler or another thread was using Python's profiling hook."
            )

    def exit(self, name: str) -> None:
        ident = unpatched.thread.get_ident()
        thread = self._threads.get(ident)
        at = len(thread.open) - 1 if thread else -1
        while thread and at >= 0 and thread.open[at][0] != name:
            at -= 1
        if not thread or at < 0:
            return
        _, before, started_s = thread.open.pop(at)
        if not thread.open:
            thread.profile.disable()
            del self._threads[ident]
        if before is not None:
            elapsed_s = unpatched.time.perf_counter() - started_s
            self._ended.append((name, before, thread.profile.getstats(), elapsed_s))
        if not thread.open and len(self._ended) > _MAX_UNFOLDED:
            with faults.contained("function profiling"):
                self._fold()

    def stop(self) -> None:
        """End the spans that are open on this thread."""
        thread = self._threads.get(unpatched.thread.get_ident())
        while thread and thread.open:
            self.exit(thread.open[-1][0])

    def take(self) -> dict[str, CallCounts]:
        with self._lock:
            self._fold()
            counts, self._counts = self._counts, {}
        return counts

    def _fold(self) -> None:
        with self._lock:
            for _ in range(len(self._ended)):
                name, before, after, elapsed_s = self._ended.popleft()
                self._counts.setdefault(name, CallCounts(name)).add_call(before, after, elapsed_s)


def enable_on_this_thread(profile: cProfile.Profile, clear: bool = False) -> bool:
    """Start a profile, or return False if another has Python's profiling hook, and keeps it."""
    monitoring = getattr(sys, "monitoring", None)
    if monitoring.get_tool(monitoring.PROFILER_ID) if monitoring else sys.getprofile():
        return False
    profile.enable()
    if monitoring:
        _confine_to_this_thread(monitoring)
        if clear:  # of our own calls
            profile.clear()
    return True


def _confine_to_this_thread(monitoring: Any) -> None:
    """Filter out other threads' calls, which from Python 3.12 cProfile mixes with this one's."""
    tool, current = monitoring.PROFILER_ID, unpatched.thread.get_ident
    owner = current()

    def confined(callback: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: callback(*args) if current() == owner else None

    watched = monitoring.get_events(tool)
    monitoring.set_events(tool, 0)
    for name in _MONITORED_EVENTS:
        event = getattr(monitoring.events, name)
        if callback := monitoring.register_callback(tool, event, None):
            monitoring.register_callback(tool, event, confined(callback))
    monitoring.set_events(tool, watched)
