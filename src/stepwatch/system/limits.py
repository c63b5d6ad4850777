"""The cores and memory that this process may use, under its affinity and its cgroups."""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from stepwatch.system.errors import may_pass
from stepwatch.system.unpatched import getpid

_NO_LIMIT = 1 << 60  # version 1 of cgroups writes a number beyond this for "unlimited"
_KILOBYTES = re.compile(r"^(\w+):\s+(\d+) kB", re.MULTILINE)


class Room(NamedTuple):
    """One limit on memory, and what is left of it."""

    kind: Literal["machine", "cgroup", "address space", "data size"]
    size_bytes: int
    free_bytes: int


class Limits:
    """The cores and the free memory that this process may use."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._memory_groups = [
            (folder, files)
            for folder in self._cgroups("memory")
            for files in (
                ("memory.max", "memory.current", "inactive_file"),
                ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            )
            if (_numbers(folder / files[0]) or [_NO_LIMIT])[0] < _NO_LIMIT
        ]

    def cores(self) -> float:
        affinity = getattr(os, "sched_getaffinity", None)
        limits = [float(len(affinity(getpid())) if affinity else os.cpu_count() or 1)]
        for folder in self._cgroups("cpu"):
            quota = _numbers(folder / "cpu.max") or (
                _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
            )
            if len(quota) == 2 and min(quota) > 0:
                limits.append(quota[0] / quota[1])
        return min(limits)

    def free_memory_bytes(self) -> int:
        return self.memory().free_bytes

    def memory(self) -> Room:
        """The machine's memory or a cgroup's, whichever has less left."""
        machine = psutil.virtual_memory()
        rooms = [Room("machine", machine.total, machine.available)]
        for folder, (limit_file, usage_file, cache_name) in self._memory_groups:
            limit, usage = _numbers(folder / limit_file), _numbers(folder / usage_file)
            if limit and usage:
                cache = _named_number(folder / "memory.stat", cache_name) or 0
                rooms.append(Room("cgroup", limit[0], max(0, limit[0] - usage[0] + cache)))
        return min(rooms, key=lambda each: each.free_bytes)

    def oom_kills(self) -> tuple[int | None, int | None]:
        """The kernel's counts of them: in our cgroups, and on the machine."""
        counts = [
            _named_number(folder / name, "oom_kill")
            for folder in self._cgroups("memory", with_parents=False)
            for name in ("memory.events", "memory.oom_control")
        ]
        in_cgroup = max((each for each in counts if each is not None), default=None)
        return in_cgroup, _named_number(self._root / "proc/vmstat", "oom_kill")

    def _cgroups(self, controller: str, *, with_parents: bool = True) -> Iterator[Path]:
        """Our groups and those above them, in either version of the hierarchy."""
        mount = self._root / "sys/fs/cgroup"
        for line in _text(self._root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top = mount / controller if controllers else mount
                group = Path(path.lstrip("/"))
                folders = [top / each for each in (group, *group.parents)]
                # A container sees its own group at the top.
                yield from folders if with_parents else [*filter(os.path.isdir, folders)][:1]


def _text(path: Path | str) -> str:
    try:
        with io.FileIO(path) as file:  # a third of the cost of a text file
            return file.read().decode(errors="replace")  # a process's name may be cut anywhere
    except OSError as error:
        if may_pass(error):  # which must not be taken for "no limit"
            raise
    return ""


def _numbers(path: Path | str) -> list[int]:
    """The numbers in a file. Empty for a missing file, and for "max"."""
    try:
        return [int(word) for word in _text(path).split()]
    except ValueError:
        return []


def _named_number(path: Path, name: str) -> int | None:
    pairs = (line.split() for line in _text(path).splitlines())
    return next((int(pair[1]) for pair in pairs if pair[:1] == [name]), None)


def scheduler_times_s(thread_id: int) -> tuple[float, float] | None:
    """How long one of our threads has run, and has waited for a core. Only Linux says."""
    times = _numbers(f"/proc/self/task/{thread_id}/schedstat")
    return (times[0] / 1e9, times[1] / 1e9) if len(times) >= 2 and times[0] else None


def sizes_in(path: str) -> dict[str, int]:
    """The sizes in a file such as /proc/self/status, in bytes. Empty if there is no such file."""
    return {name: int(kilobytes) * 1024 for name, kilobytes in _KILOBYTES.findall(_text(path))}
