"""Says when an open window has reached its limit of steps, seconds or megabytes."""

import ctypes
import functools
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from statistics import median

import psutil

from stepwatch.store.records import WindowSettings
from stepwatch.system.units import count, counted, duration

_MOST_BYTES_PER_S = 1.5e9  # that events come to: twice what tiny operators give on a fast core
_SLOW_BYTES_PER_S = 200e6  # above which growth within a step may well be a forward pass's tensors
_FILE_PER_MEMORY = 0.9  # a trace's size, for each byte that Kineto takes while it records
_READING_EVERY_NS = 100_000_000  # unless a limit needs more: a reading holds up the allocator
_READINGS_AT_EDGES = 64  # that are kept, which bounds the cost of their median
_LATEST_RATES = 3  # by which slow growth within a step is judged
_LASTING_RATES = 5  # that fast growth must last: a tick each, so longer than most forward passes
_MIN_RATES_AT_EDGES = 3  # the fewest whose median ignores one jump
_MIN_RATES_BETWEEN = 2  # one alone may be a tensor that has just been made

_Reading = tuple[int, int]  # when, and the bytes in use


class WindowLimits:
    """Holds one window at a time to `max_window_steps`, `max_window_s` and `max_window_mb`.

    Kineto does not say how much it holds, so the size is estimated: by the previous window's rate,
    or else by the steady part of the heap's growth. A model's activations come and go, and Kineto's
    events only come.
    """

    def __init__(self, settings: WindowSettings) -> None:
        self._settings = settings
        self.bytes_per_s: float | None = None  # of the last window
        self._start_ns = 0
        self._at_edges = deque[_Reading](maxlen=_READINGS_AT_EDGES)
        self._between = deque[_Reading](maxlen=_LASTING_RATES + 1)
        # A small limit must not be passed before there are enough readings to see it coming.
        soonest_ns = settings.max_window_mb * 1e6 / _MOST_BYTES_PER_S * 1e9
        self._edge_every_ns = min(soonest_ns / _MIN_RATES_AT_EDGES, _READING_EVERY_NS)

    def begin(self, now_ns: int) -> None:
        self._start_ns = now_ns
        for readings in (self._at_edges, self._between):
            readings.clear()
            readings.append((now_ns, _bytes_in_use()))

    def reached(self, now_ns: int, steps: int = 0) -> str | None:
        """The limit that the window has reached, in words, or None. `steps` is 0 within a step."""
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
        if now_ns - readings[-1][0] >= (self._edge_every_ns if steps else _READING_EVERY_NS):
            readings.append((now_ns, _bytes_in_use()))
        if len(rates := _rates(self._at_edges)) >= _MIN_RATES_AT_EDGES:
            return min(median(rates), _MOST_BYTES_PER_S)
        rates = _rates(self._between)
        latest = rates[-_LATEST_RATES:]
        if len(latest) >= _MIN_RATES_BETWEEN and max(latest) <= _SLOW_BYTES_PER_S:
            return min(latest)
        return min(*rates, _MOST_BYTES_PER_S) if len(rates) == _LASTING_RATES else 0.0


def _rates(readings: deque[_Reading]) -> list[float]:
    return [(b - a) / (end - start) * 1e9 for (start, a), (end, b) in pairwise(list(readings))]


class _Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("figures", ctypes.c_size_t * 10),)


def _bytes_in_use() -> int:
    """The heap's size, from glibc if it is the allocator. RSS hides growth into freed memory."""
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
