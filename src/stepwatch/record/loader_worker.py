"""A loader worker's own account of its time, and whether that is worth recording."""

import os
import sys
from collections.abc import Callable

from stepwatch.record import faults
from stepwatch.record.memory.follower import MemoryFollower
from stepwatch.record.memory.host import HostMemory
from stepwatch.record.native.core import core
from stepwatch.record.threads import sleep, start_thread
from stepwatch.store.memory_records import MemoryLevel
from stepwatch.store.records import WorkerTotals
from stepwatch.system.unpatched import time

_ALWAYS_KEPT_PASSES = 8  # so that a short run has all its workers, and a long one stays small
_LONG_LIFE_NS = 600_000_000_000  # workers that live so long are too few to fill the folder
_WORTH_RECORDING_NS = 200_000_000  # of fetching, beside which the start of recording is 3%


class WorkerMeter:
    """Adds up a worker's time in its fetches and between them."""

    def __init__(
        self,
        worker_id: int,
        worker_count: int,
        is_first_pass: bool,
        keep: Callable[[], object],
        memory: MemoryFollower,
    ) -> None:
        """`keep` is called once the worker has proved worth recording, if it is not at first."""
        self._started_ns, self._keep = core.now_ns(), keep
        self._first_fetch_ns: int | None = None
        self._batches = self._busy_ns = self._cpu_ns = self._depth = 0
        self._fetch_began = 0, 0  # on the clock, and in CPU time
        self._between_cpu_ns = self._fetch_ended_cpu_ns = 0
        self.is_start_sampled = False
        self._memory = memory
        self._memory_due_ns = self._started_ns + _WORTH_RECORDING_NS
        # Workers that are started anew for each epoch would fill the folder. Later ones are kept
        # at random, and ever more rarely, unless they live long.
        process = sys.modules["multiprocessing.process"].current_process()
        started = (getattr(process, "_identity", ()) or (1,))[-1]
        passes = max(0, started - 1 - worker_id) // max(1, worker_count) + 1
        draw = int.from_bytes(os.urandom(4), "little") / 2**32
        self._is_chosen = draw * passes <= _ALWAYS_KEPT_PASSES
        # A thread adds several percent to the life of a brief worker, so most passes have none.
        self._is_watched = self._is_chosen and (is_first_pass or draw * passes <= 1)
        # One shows how they all start, and they take turns at that.
        self.is_kept = self._is_watched and worker_id == (passes - 1) % max(1, worker_count)

    def keep_once_busy(self) -> None:
        """From a thread, since a single fetch may be what takes the time, or may never end."""

        def watch() -> None:
            short_by_ns = _WORTH_RECORDING_NS
            while not self.is_kept:
                sleep(max(short_by_ns, _WORTH_RECORDING_NS / 2) / 1e9)
                in_fetch_ns = core.now_ns() - self._fetch_began[0] if self._depth else 0
                short_by_ns = _WORTH_RECORDING_NS - self._busy_ns - in_fetch_ns
                if short_by_ns <= 0:
                    self._begin_keeping()

        if self._is_watched and not self.is_kept:
            start_thread(watch, "sampling a loader's worker")

    def __enter__(self) -> None:
        """Around each fetch. They nest where the dataset has a loader of its own."""
        if not self._depth:
            if not self.is_kept and self._has_proved_worth_keeping():
                self._begin_keeping()
            if self.is_kept and core.now_ns() >= self._memory_due_ns:
                self._read_memory()
            self._fetch_began = core.now_ns(), time.process_time_ns()
            if self._batches:
                self._between_cpu_ns += self._fetch_began[1] - self._fetch_ended_cpu_ns
            self._first_fetch_ns = self._first_fetch_ns or self._fetch_began[0]
        self._depth += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._batches += kind is None
            self._busy_ns += core.now_ns() - self._fetch_began[0]
            self._fetch_ended_cpu_ns = time.process_time_ns()
            self._cpu_ns += self._fetch_ended_cpu_ns - self._fetch_began[1]

    def totals(self) -> WorkerTotals:
        figures = self._first_fetch_ns, self._batches, self._busy_ns, self._cpu_ns
        return WorkerTotals(self._started_ns, *figures, self.is_start_sampled, self._between_cpu_ns)

    @faults.guarded("watching a worker's memory")
    def _read_memory(self) -> None:
        with faults.skipped_in_a_shortage():
            level = MemoryLevel(core.now_ns(), self._batches, HostMemory.read().unshared)
            self._memory_due_ns = level.time_ns + self._memory.add(level)

    def _has_proved_worth_keeping(self) -> bool:
        if self._is_chosen and not self._is_watched and self._busy_ns >= _WORTH_RECORDING_NS:
            return True
        return core.now_ns() - self._started_ns >= _LONG_LIFE_NS

    def _begin_keeping(self) -> None:
        self.is_kept = True
        self._keep()
