"""Says when an open window has to end."""

from itertools import pairwise

import psutil

from stepwatch._units import count, counted, duration
from stepwatch.store.records import WindowSettings

_MOST_BYTES_PER_S = 200e6  # that one thread's events come to
_FILE_PER_MEMORY = 1.15  # a trace's size, for each byte that Kineto takes while it records
_READING_EVERY_NS = 100_000_000


class Caps:
    """Kineto does not say how much it holds, so a window's size is estimated.

    The estimate goes by the previous window's rate, or else by the steady part of the process's
    growth. A model's activations come and go, and Kineto's events only come.
    """

    def __init__(self, settings: WindowSettings) -> None:
        self._settings = settings
        self.bytes_per_s: float | None = None  # of the last window
        self._start_ns = 0
        self._readings: list[tuple[int, int]] = []

    def begin(self, now_ns: int) -> None:
        self._start_ns, self._readings = now_ns, []
        self._read(now_ns)

    def reached(self, now_ns: int, steps: int = 0) -> str | None:
        settings, age_s = self._settings, (now_ns - self._start_ns) / 1e9
        if settings.emit_nvtx:  # which keeps nothing
            return None
        if steps >= settings.max_window_steps:
            return f"it reached {counted(steps, 'step')} (max_window_steps)"
        if age_s >= settings.max_window_s:
            return f"it reached {duration(settings.max_window_s)} (max_window_s)"
        self._read(now_ns)
        if age_s * (self.bytes_per_s or self._growth_per_s()) >= settings.max_window_mb * 1e6:
            return f"it reached about {count(settings.max_window_mb)} MB (max_window_mb)"
        return None

    def _read(self, now_ns: int) -> None:
        is_due = not self._readings or now_ns - self._readings[-1][0] >= _READING_EVERY_NS
        if is_due and not self.bytes_per_s:
            self._readings = [*self._readings[-3:], (now_ns, psutil.Process().memory_info().rss)]

    def _growth_per_s(self) -> float:
        rates = [(b - a) / (end - start) * 1e9 for (start, a), (end, b) in pairwise(self._readings)]
        if len(rates) < 2 or max(rates) > _MOST_BYTES_PER_S:
            return 0.0
        return min(rates) * _FILE_PER_MEMORY
