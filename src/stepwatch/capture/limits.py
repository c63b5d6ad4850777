"""Says when an open window has to end."""

import ctypes
import functools
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from statistics import median

import psutil

from stepwatch.store.records import WindowSettings
from stepwatch.system.units import count, counted, duration

_MOST_BYTES_PER_S = 200e6  # that one thread's events come to
_FILE_PER_MEMORY = 0.9  # a trace's size, for each byte that Kineto takes while it records
_READING_EVERY_NS = 100_000_000

_Reading = tuple[int, int]  # when, and the bytes in use


class WindowCaps:
    """Kineto does not say how much it holds, so a window's size is estimated.

    The estimate goes by the previous window's rate, or else by the steady part of the heap's
    growth. A model's activations come and go, and Kineto's events only come.
    """

    def __init__(self, settings: WindowSettings) -> None:
        self._settings = settings
        self.bytes_per_s: float | None = None  # of the last window
        self._start_ns = 0
        self._at_edges, self._between = deque[_Reading](maxlen=64), deque[_Reading](maxlen=4)

    def begin(self, now_ns: int) -> None:
        self._start_ns = now_ns
        for readings in (self._at_edges, self._between):
            readings.clear()
            readings.append((now_ns, _bytes_in_use()))

    def reached(self, now_ns: int, steps: int = 0) -> str | None:
        """`steps` is given at the edge of one."""
        settings, age_s = self._settings, (now_ns - self._start_ns) / 1e9
        if settings.emit_nvtx:  # which keeps nothing
            return None
        if steps >= settings.max_window_steps:
            return f"it reached {counted(steps, 'step')} (max_window_steps)"
        if age_s >= settings.max_window_s:
            return f"it reached {duration(settings.max_window_s)} (max_window_s)"
        rate = self.bytes_per_s or self._growth_per_s(now_ns, steps) * _FILE_PER_MEMORY
        if age_s * rate >= settings.max_window_mb * 1e6:
            return f"its estimated size reached {count(settings.max_window_mb)} MB (max_window_mb)"
        return None

    def _growth_per_s(self, now_ns: int, steps: int) -> float:
        readings = self._at_edges if steps else self._between
        if now_ns - readings[-1][0] >= _READING_EVERY_NS:
            readings.append((now_ns, _bytes_in_use()))
        if len(rates := _rates(self._at_edges)) >= 3:
            return min(median(rates), _MOST_BYTES_PER_S)
        rates = _rates(self._between)
        return min(rates) if len(rates) >= 2 and max(rates) <= _MOST_BYTES_PER_S else 0.0


def _rates(readings: deque[_Reading]) -> list[float]:
    return [(b - a) / (end - start) * 1e9 for (start, a), (end, b) in pairwise(list(readings))]


class _Heap(ctypes.Structure):
    _fields_ = (("figures", ctypes.c_size_t * 10),)


def _bytes_in_use() -> int:
    """The process's size hides growth into freed memory, so ask glibc where it is the allocator."""
    if ask := _mallinfo():
        _, _, _, _, mapped, _, _, allocated, _, _ = ask().figures
        return int(mapped + allocated)
    return psutil.Process().memory_info().rss


@functools.cache
def _mallinfo() -> Callable[[], _Heap] | None:
    try:
        process = ctypes.CDLL(None)
        function, malloc = process.mallinfo2, process.malloc
        glibcs = ctypes.CDLL("libc.so.6").malloc
    except (AttributeError, OSError, TypeError):
        return None
    function.restype = _Heap
    addresses = {ctypes.cast(each, ctypes.c_void_p).value for each in (malloc, glibcs)}
    return function if len(addresses) == 1 else None
