"""Reads what this process, its workers and its device use, and how fast the machine runs."""

import contextlib
import functools
import sys
from typing import Any

import msgspec
import psutil

from stepwatch.record.accelerator import Accelerator
from stepwatch.record.device.nvml import NvmlReader
from stepwatch.record.memory.host import HostMemory, nearest, rlimits
from stepwatch.record.memory.workers import WorkerMemory
from stepwatch.record.native.core import core
from stepwatch.store.records import ResourceReading
from stepwatch.system.attributes import stored
from stepwatch.system.limits import Limits, Room, scheduler_times_s
from stepwatch.system.unpatched import times

_BLOCK_BYTES = 512  # the unit of `ru_inblock`, whatever the disk
_LIMITS_INTERVAL_NS = 30_000_000_000  # reading cgroups opens many files, and limits seldom change
_MUCH_OF_ROOM = 0.1  # that we have taken or given back, after which it is read again
_PEAKS = (
    "total_bytes",
    "shared_bytes",
    "worker_copied_bytes",
    "memory_bytes",
    "worker_memory_bytes",
    "workers",
    "device_memory_bytes",
    "device_reserved_bytes",
)

# Part of the run folder's format: other work would give readings that can't be compared. It is all
# in C and allocates nothing, so a debugger, tracemalloc or the state of the heap can't slow it.
_reference_work = functools.partial(max, bytes(1000))
_TRIES = 3  # the first meets cold caches, and any one may be interrupted


class ResourceSampler:
    """Takes the readings of a process that trains, which cover its loaders' workers too."""

    def __init__(self, training_thread_id: int | None) -> None:
        self._thread_id = training_thread_id
        self._limits = Limits()
        self._cores, self._limits_read_ns = 0.0, 0
        self._room, self._total_at_room = Room("machine", 0, 0), 0
        self._workers, self.held_bytes = WorkerMemory(), 0
        self._process = psutil.Process()
        self._worker_cpu_s = 0.0
        self._utilization: NvmlReader | None = None

    def sample(self, now_ns: int, accelerator: Accelerator | None) -> ResourceReading:
        cpu = times()
        # Workers that have ended are in the totals that the system keeps for a process's children.
        worker_cpu_s = cpu.children_user + cpu.children_system
        read_bytes = _own_read_bytes(self._process)
        resident: dict[int, int] = {}
        for pid in _worker_pids():
            core.make_way()
            with contextlib.suppress(psutil.Error):
                worker = psutil.Process(pid)
                worker_cpu = worker.cpu_times()
                worker_cpu_s += worker_cpu.user + worker_cpu.system
                if memory_bytes := worker.memory_info().rss:
                    resident[pid] = memory_bytes
                if read_bytes is not None:
                    read_bytes += _read_bytes(worker) or 0
        self._worker_cpu_s = max(self._worker_cpu_s, worker_cpu_s)
        core.make_way()
        own = HostMemory.read()
        workers = self._workers.read(resident, own.unshared)
        shared_bytes, self.held_bytes = max(own.shared, workers.shared), own.held
        total_bytes = own.resident - own.shared + shared_bytes + workers.own
        limit = nearest([self._room_at(now_ns, total_bytes), *rlimits(own)])
        core.make_way()
        thread_s = scheduler_times_s(self._thread_id) if self._thread_id else None
        sample = ResourceReading(
            time_ns=now_ns,
            cpu_s=cpu.user + cpu.system,
            worker_cpu_s=self._worker_cpu_s,
            memory_bytes=own.resident,
            worker_memory_bytes=workers.own,
            workers=len(resident),
            read_bytes=read_bytes,
            cores=self._cores,
            free_memory_bytes=limit.free_bytes,
            thread_cpu_s=thread_s[0] if thread_s else None,
            thread_queued_s=thread_s[1] if thread_s else None,
            reference_ns=time_reference_work(),
            limit=limit,
            total_bytes=total_bytes,
            shared_bytes=shared_bytes,
            worker_copied_bytes=workers.copied,
            high_water_bytes=own.high_water,
        )
        return self._with_device(sample, accelerator) if accelerator else sample

    def _room_at(self, now_ns: int, total_bytes: int) -> Room:
        """Between two readings of the limits, what we take is taken off what was free."""
        is_due = not self._cores or now_ns - self._limits_read_ns > _LIMITS_INTERVAL_NS
        if is_due:
            self._cores, self._limits_read_ns = self._limits.cores(), now_ns
        if is_due or abs(total_bytes - self._total_at_room) > _MUCH_OF_ROOM * self._room.free_bytes:
            self._room, self._total_at_room = self._limits.memory(), total_bytes
        free_bytes = self._room.free_bytes - (total_bytes - self._total_at_room)
        return self._room._replace(free_bytes=max(0, free_bytes))

    def _with_device(self, sample: ResourceReading, accelerator: Accelerator) -> ResourceReading:
        statistics = accelerator.memory_statistics()
        used = self._utilization = self._utilization or NvmlReader(accelerator.uuid)
        used.read(sample.time_ns)
        return msgspec.structs.replace(
            sample,
            device_memory_bytes=statistics.get("allocated_bytes.all.peak"),
            device_reserved_bytes=statistics.get("reserved_bytes.all.current"),
            allocator_retries=statistics.get("num_alloc_retries"),
            device_utilization_total=used.total,
            device_utilization_samples=used.readings,
            device_is_shared=used.is_shared,
        )


def combine_samples(earlier: ResourceReading, later: ResourceReading) -> ResourceReading:
    peaks = {
        name: max(getattr(earlier, name) or 0, getattr(later, name))
        for name in _PEAKS
        if getattr(later, name) is not None
    }
    return msgspec.structs.replace(later, **peaks)


def _own_read_bytes(process: psutil.Process) -> int | None:
    """On Linux, psutil's count can be had without opening a file."""
    usage: Any = sys.modules.get("resource")  # as psutil imported it: it may be the script's own
    if not (sys.platform == "linux" and "getrusage" in stored(usage)):
        return _read_bytes(process)
    both = usage.RUSAGE_SELF, usage.RUSAGE_CHILDREN
    return int(sum(usage.getrusage(each).ru_inblock for each in both)) * _BLOCK_BYTES


def _read_bytes(process: psutil.Process) -> int | None:
    try:
        return process.io_counters().read_bytes
    except (AttributeError, NotImplementedError, ValueError, OSError, psutil.Error):
        return None  # macOS and some sandboxes keep no count


def _worker_pids() -> list[int]:
    # `active_children()` would reap them, and psutil would scan every process on the machine.
    children = getattr(sys.modules.get("multiprocessing.process"), "_children", ())
    launchers = [getattr(child, "_popen", None) for child in list(children)]
    return [launcher.pid for launcher in launchers if launcher and launcher.returncode is None]


def time_reference_work() -> int | None:
    """How fast this machine runs Python just now, in ns. None if the clock is too coarse."""
    times_ns = []
    for _ in range(_TRIES):
        start_ns = core.now_ns()
        _reference_work()
        times_ns.append(core.now_ns() - start_ns)
    return min(times_ns) or None
