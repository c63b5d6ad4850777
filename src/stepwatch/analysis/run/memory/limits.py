"""A process's latest measurement of a step's memory, and the limits that it ran under."""

from stepwatch.store.memory_records import MemoryLimit, MemoryUse
from stepwatch.store.reader import StoredProcess


def use_of(process: StoredProcess) -> MemoryUse | None:
    """The latest. A sweep's smaller models are not measured."""
    return process.memory_uses[-1] if process.memory_uses else None


def host_limit_of(process: StoredProcess) -> MemoryLimit | None:
    for reading in reversed(process.resources):
        if reading.limit or reading.free_memory_bytes is not None:
            return reading.limit or MemoryLimit("machine", 0, reading.free_memory_bytes or 0)
    return None


def device_limit_of(process: StoredProcess) -> MemoryLimit | None:
    """With what the highest peak has left free."""
    limit = next((each.limit for each in reversed(process.memory_uses) if each.limit), None)
    if not limit:
        return None
    peaks = [x.device_memory_bytes or 0 for x in process.resources]
    peak_bytes = max([*peaks, *(x.peak_bytes for x in process.memory_uses if x.is_on_device)])
    return MemoryLimit(limit.kind, limit.size_bytes, max(0, limit.free_bytes - peak_bytes))
