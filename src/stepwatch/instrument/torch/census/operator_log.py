"""Logs this thread's operators, and autograd's, with torch's legacy profiler.

Kineto would attach CUPTI on any machine with a GPU, even to trace the host alone. A dispatch mode
would change which kernels run, and keep compiled code from running.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from stepwatch.capture.kineto import end_any_census, is_safe_to_switch
from stepwatch.instrument.patches import AnyFunction, Patches
from stepwatch.instrument.torch.annotations import TraceAnnotations
from stepwatch.record import faults
from stepwatch.record.native.uncompiled import uncompiled

_ERRORS_ONLY = 2
# torch moves all of a thread's events each time that their number doubles, from the first figure.
_FIRST_CAPACITY, _LONGEST_MOVE_US = 1024, 0.5  # for each event


class OperatorLog:
    """The events of each thread, in order. An operator's two have one handle."""

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self.threads: dict[int, list[Any]] = {}
        self.moves: dict[int, dict[int, float]] = {}  # microseconds, by the event that they follow
        self.annotations = TraceAnnotations(for_nvtx=False, marks_steps=False)
        self.patches: Patches = self.annotations.patches
        self._is_on = self._is_over = False

    @property
    def operators(self) -> int:
        return sum(map(len, self.threads.values())) // 2

    def start(self) -> None:
        autograd = self._torch.autograd
        self.annotations.follow_scripts_ranges()
        self.patches.wrap(autograd.profiler.record_function, "__exit__", self._wrap_exit)
        for module in filter(None, (autograd, sys.modules.get("torch.autograd.profiler_legacy"))):
            enable, _ = self.patches.before(
                module, "_enable_profiler_legacy", lambda *args: end_any_census()
            )
            if module is autograd:
                self._enable = enable
        self.patches.on_undo(_hide_warnings(self._torch))
        self._resume()

    def stop(self) -> None:
        self._is_over = True
        try:
            self.annotations.close()
        finally:
            self._pause()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Which also brings `threads` up to date."""
        was_on = self._is_on
        self._pause()
        try:
            yield
        finally:
            if was_on and not self._is_over:
                self._resume()

    def _resume(self) -> None:
        options = self._torch._C._profiler
        no_more = False, False, False, False, options._ExperimentalConfig()
        self._enable(options.ProfilerConfig(options.ProfilerState.CPU, True, *no_more))
        self._is_on = True

    def _pause(self) -> None:
        was_on, self._is_on = self._is_on, False
        for events in self._torch.autograd._disable_profiler_legacy() if was_on else ():
            if events:
                thread = events[0].thread_id()
                earlier = self.threads.setdefault(thread, [])
                moves = {len(earlier) + at: us for at, us in moves_in(events)}
                self.moves.setdefault(thread, {}).update(moves)
                earlier.extend(events)

    def _wrap_exit(self, original: AnyFunction) -> AnyFunction:
        """A range that began under Kineto would take our state for Kineto's, and crash."""
        began_before = faults.guarded("following the script's ranges")(
            self.annotations.began_before
        )

        @functools.wraps(original)
        @uncompiled
        def __exit__(record: Any, *exception: object) -> Any:
            is_older = self._is_on and began_before(record) is not False  # None after a fault
            with self.paused() if is_older and is_safe_to_switch() else contextlib.nullcontext():
                return original(record, *exception)

        return __exit__


def moves_in(events: list[Any]) -> Iterator[tuple[int, float]]:
    """The log's own pauses. They come at the same place in each census, as no other pause does."""
    at = _FIRST_CAPACITY
    while at + 1 < len(events):
        yield at, min(events[at + 1].start_us() - events[at].start_us(), _LONGEST_MOVE_US * at)
        at *= 2


def _hide_warnings(torch: ModuleType) -> Callable[[], None]:
    """The profiler can't take a nested tensor's shape, and logs a traceback for each operator.

    This hides the warnings that C++ logs by itself, and returns the way to undo that.
    """
    ctypes = sys.modules["ctypes"]
    level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    before, level.value = level.value, max(level.value, _ERRORS_ONLY)
    return lambda: setattr(level, "value", before)
