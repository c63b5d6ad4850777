"""The memory that a loader's workers add: their own pages, and the batches in shared memory.

A forked worker's resident size says little, since most of that is its parent's pages.
"""

import contextlib
import os
from dataclasses import dataclass, field
from typing import NamedTuple

from stepwatch.record.native.core import core
from stepwatch.system.limits import sizes_in
from stepwatch.system.unpatched import time

SHARED_FOLDER = "/dev/shm"

# The kernel walks all of a worker's pages to say which are its own, at about 5 ms a gigabyte. So
# one worker is read at a time, and then none for so many times as long. Growth is worth more.
_PACE, _PACE_IN_GROWTH = 200, 25
_GROWTH_BYTES = 16e6
# Of reading the first workers, at the quicker pace too, so that a short run has a few readings.
_FIRST_NS = 30_000_000
_MAX_DESCRIPTORS = 2048  # that are looked at, at 5 µs each
_BLOCK_BYTES = 512


class WorkersBytes(NamedTuple):
    """All workers together, in bytes."""

    own: int
    copied: int  # of that: the parent's pages, which a write has made the worker's
    shared: int


@dataclass
class _Worker:
    inherited: int  # its anonymous memory when it was first seen
    own: int | None = None
    copied: int = 0
    shared: dict[int, int] = field(default_factory=dict)


class WorkerMemory:
    """Reads the workers in turn, and keeps each one's latest figures."""

    def __init__(self) -> None:
        self._workers: dict[int, _Worker] = {}
        self._own_shared: dict[int, int] = {}
        self._due_ns, self._quick_ns = 0, _FIRST_NS

    def read(self, resident: dict[int, int], parent_bytes: int) -> WorkersBytes:
        """`resident` is by pid. `parent_bytes` is the anonymous memory of this process."""
        if self._workers.keys() - resident.keys():
            self._quick_ns = 0  # a loop that keeps forking has no core to spare
        self._workers = {pid: each for pid, each in self._workers.items() if pid in resident}
        for pid in resident.keys() - self._workers.keys():
            self._workers = {pid: _Worker(parent_bytes)} | self._workers
        if not resident:
            return WorkersBytes(0, 0, 0)
        if core.now_ns() >= self._due_ns:
            self._read_next()
        known = [each for each in self._workers.values() if each.own is not None]
        if not known:
            return WorkersBytes(sum(resident.values()) * (not _can_tell()), 0, 0)
        shared = self._own_shared | {key: x for each in known for key, x in each.shared.items()}
        scale = len(resident) / len(known)
        return WorkersBytes(
            round(sum(each.own or 0 for each in known) * scale),
            round(sum(each.copied for each in known) * scale),
            sum(shared.values()),
        )

    def _read_next(self) -> None:
        began_ns, pid = time.thread_time_ns(), next(iter(self._workers))
        worker = self._workers[pid] = self._workers.pop(pid)  # to the back of the queue
        pages, before = sizes_in(f"/proc/{pid}/smaps_rollup"), worker.own or 0
        if "Anonymous" in pages:
            worker.own = max(0, pages["Private_Dirty"] - pages.get("Pss_Shmem", 0))
            worker.inherited = min(worker.inherited, pages["Anonymous"])
            worker.copied = max(0, worker.own - (pages["Anonymous"] - worker.inherited))
            worker.shared, self._own_shared = _shared_files(pid), _shared_files("self")
        spent_ns = time.thread_time_ns() - began_ns
        self._quick_ns -= spent_ns
        is_quick = (worker.own or 0) - before > _GROWTH_BYTES or self._quick_ns > 0
        self._due_ns = core.now_ns() + spent_ns * (_PACE_IN_GROWTH if is_quick else _PACE)


def _can_tell() -> bool:
    return os.path.exists("/proc/self/smaps_rollup")


def _shared_files(pid: int | str) -> dict[int, int]:
    """Sizes by inode. A worker holds a batch's file open until the loop has received it."""
    sizes: dict[int, int] = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd")[:_MAX_DESCRIPTORS]:
            with contextlib.suppress(OSError):
                # Any other file may be on a server that has stalled.
                if os.readlink(path := f"/proc/{pid}/fd/{name}").startswith(SHARED_FOLDER):
                    status = os.stat(path)
                    sizes[status.st_ino] = status.st_blocks * _BLOCK_BYTES
    return sizes
