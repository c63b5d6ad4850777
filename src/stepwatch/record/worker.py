"""A loader worker's own account of its time, and whether that is worth a file."""

import random
import sys
from collections.abc import Callable
from typing import Any

from stepwatch.record.core import core
from stepwatch.record.unpatched import time
from stepwatch.store.records import WorkerTotals

_ALWAYS_KEPT_PASSES = 8
_LONG_LIFE_NS = 600_000_000_000


class WorkerMeter:
    def __init__(self, worker_count: int) -> None:
        self._started_ns = core.now_ns()
        self._first_fetch_ns: int | None = None
        self._batches = self._busy_ns = self._cpu_ns = 0
        self._is_fetching = False
        # Workers that are started anew for each epoch would fill the folder. Later ones are kept
        # at random, and ever more rarely, unless they live long.
        process = sys.modules["multiprocessing.process"].current_process()
        passes = (getattr(process, "_identity", ()) or (1,))[-1] / max(1, worker_count)
        is_chosen = random.Random().random() * passes <= _ALWAYS_KEPT_PASSES
        self.kept_from_ns = self._started_ns + (0 if is_chosen else _LONG_LIFE_NS)

    def fetch(self, original: Callable[..., Any], *args: Any) -> Any:
        if self._is_fetching:  # the dataset has a loader of its own
            return original(*args)
        self._is_fetching = True
        started_ns, cpu_ns = core.now_ns(), time.process_time_ns()
        self._first_fetch_ns = self._first_fetch_ns or started_ns
        try:
            batch = original(*args)
            self._batches += 1
            return batch
        finally:
            self._is_fetching = False
            self._busy_ns += core.now_ns() - started_ns
            self._cpu_ns += time.process_time_ns() - cpu_ns

    def totals(self) -> WorkerTotals:
        return WorkerTotals(
            self._started_ns, self._first_fetch_ns, self._batches, self._busy_ns, self._cpu_ns
        )
