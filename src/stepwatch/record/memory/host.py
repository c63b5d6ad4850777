"""What this process holds of the host's memory, and the limit on that which is nearest."""

import sys
from typing import Any, NamedTuple

import psutil

from stepwatch.store.memory_records import MemoryLimit, OomKills
from stepwatch.system.attributes import stored
from stepwatch.system.limits import Limits, Room, sizes_in

_MALLINFO_FIELDS, _FREE_BYTES = 10, 8  # of glibc's `struct mallinfo2`, and which is `fordblks`


class HostMemory(NamedTuple):
    """One reading of this process, in bytes."""

    resident: int
    held: int  # without mapped files, whose pages the kernel can drop
    shared: int = 0
    high_water: int = 0
    address_space: int = 0
    data: int = 0

    @property
    def unshared(self) -> int:
        return self.held - self.shared

    @classmethod
    def read(cls) -> "HostMemory":
        sizes = sizes_in("/proc/self/status")
        if "RssAnon" not in sizes:  # not Linux, or a sandbox
            seen = psutil.Process().memory_info()
            return cls(seen.rss, seen.rss, address_space=seen.vms)
        held = sizes["RssAnon"] + sizes["RssShmem"] + sizes.get("VmSwap", 0)
        return cls(sizes["VmRSS"], held, *(sizes[x] for x in _AS_THEY_ARE))


_AS_THEY_ARE = ("RssShmem", "VmHWM", "VmSize", "VmData")


def rlimits(memory: HostMemory) -> list[Room]:
    """Those that are set. A script may set one at any time."""
    resource: Any = sys.modules.get("resource")  # as psutil imported it: it may be the script's own
    if not (sys.platform == "linux" and "getrlimit" in stored(resource)):  # no other enforces them
        return []
    address_space, data = (
        resource.getrlimit(x)[0] for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    )
    rooms = [
        Room("address space", address_space, max(0, address_space - memory.address_space)),
        Room("data size", data, max(0, data - memory.data)),
    ]
    return [each for each in rooms if each.size_bytes > 0]


def nearest(rooms: list[Room]) -> MemoryLimit:
    return MemoryLimit(*min(rooms, key=lambda each: each.free_bytes))


def host_limit(memory: HostMemory) -> MemoryLimit:
    return nearest([Limits().memory(), *rlimits(memory)])


class OomKillCounter:
    """Counts the kernel's kills for want of memory from now on."""

    def __init__(self) -> None:
        self._before = Limits().oom_kills()

    def read(self) -> OomKills:
        limits = Limits()
        in_cgroup, on_machine = (
            None if before is None or now is None else max(0, now - before)
            for before, now in zip(self._before, limits.oom_kills(), strict=True)
        )
        return OomKills(in_cgroup, on_machine, MemoryLimit(*limits.memory()))


def heap_slack_bytes() -> int | None:
    """What glibc's malloc has been given back, and keeps. It walks its lists to say."""
    ctypes = sys.modules["ctypes"]  # torch has imported it
    if sys.platform != "linux" or not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return None
    fields = [("sizes", ctypes.c_size_t * _MALLINFO_FIELDS)]
    mallinfo.restype = type("Mallinfo", (ctypes.Structure,), {"_fields_": fields})
    return int(mallinfo().sizes[_FREE_BYTES])
