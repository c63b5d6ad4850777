"""Memory that is still growing when the run ends, or that is held for nothing."""

from collections.abc import Iterator

from stepwatch.analysis.findings._kind import Cause, Check, Kind
from stepwatch.analysis.findings._leak_words import cause_of_copying, cause_of_leak, limit_in_words
from stepwatch.analysis.run.job_memory import JobMemory
from stepwatch.analysis.run.memory.leaks import LEAST_BYTES, LEAST_UNHELD_BYTES, Leak
from stepwatch.analysis.run.memory.limits import device_limit_of, host_limit_of
from stepwatch.store.memory_records import MemoryLimit
from stepwatch.system.units import duration, size

_FAR_OFF_S = 7 * 24 * 3600  # few runs last longer


def detect(job: JobMemory) -> Iterator[Cause]:
    """What several ranks have, or both memories, is one finding."""
    alike: dict[str, list[Leak]] = {}
    for leak in filter(_is_a_threat, job.leaks):
        alike.setdefault(leak.holders[0].name if leak.holders else leak.memory, []).append(leak)
    for leaks in alike.values():
        worst = max(leaks, key=lambda each: each.size_bytes)
        rank = job.rank_of([each.process for each in leaks])
        yield cause_of_leak(worst, rank, after="" if job.death else _time_left(worst))
    if job.copying:
        most = max(job.copying, key=lambda each: each.copied_bytes)
        yield cause_of_copying(most, job.rank_of([each.process for each in job.copying]))


def notes_on(job: JobMemory) -> Iterator[str]:
    for leak in job.leaks:
        if leak.room_to_grow is not None and not _is_a_threat(leak):
            holder = leak.holders[0]
            bound = f"stops at {size(holder.capacity_bytes)}" if holder.capacity_bytes else ""
            yield (
                f"Memory was still growing as {holder.name} filled, which "
                f"{bound or 'the script seems to bound'}."
            )


def _limit_of(leak: Leak) -> MemoryLimit | None:
    return (device_limit_of if leak.memory == "device" else host_limit_of)(leak.process)


def _copies(leak: Leak) -> int:
    """Each worker has the same leak."""
    workers = max((each.workers for each in leak.process.resources), default=1)
    return max(1, workers) if leak.memory == "workers" and leak.process.memory_levels else 1


def _is_a_threat(leak: Leak) -> bool:
    limit = _limit_of(leak)
    if (room := leak.room_to_grow) is not None:
        return bool(limit and room * _copies(leak) > limit.free_bytes)
    return not (leak.rise and limit and limit.free_bytes / leak.rise.bytes_per_s > _FAR_OFF_S)


def _time_left(leak: Leak) -> str:
    is_collected = any(each.growth == "cycle" for each in leak.holders)
    if not (leak.rise and (limit := _limit_of(leak))) or is_collected:
        return ""
    free, per_step = limit.free_bytes / _copies(leak), leak.rise.bytes_per_step
    of = f" of {limit_in_words(limit)}" * bool(limit.size_bytes)
    steps = f", after {free / per_step:,.0f} more steps" if per_step else ""
    return (
        f"At that rate the {size(limit.free_bytes)} that are left{of} run out in "
        f"{duration(free / leak.rise.bytes_per_s)}{steps}."
    )


KIND = Kind(
    name="memory_growth",
    title="Memory keeps growing",
    checks=[
        Check(
            JobMemory,
            detect,
            when="The memory of the process, a worker or the device rises steadily to the end, by "
            f"{LEAST_BYTES / 1e6:.0f} MB, or {LEAST_UNHELD_BYTES / 1e6:.0f} MB on the host with no "
            "holder, and would run out within a week; or cycles keep dead tensors; or workers "
            "copy their dataset",
            saving="None. It gives [the holder](memory.md#leaks), its line and the time left",
        )
    ],
    is_threat=True,
    has_several_causes=True,
)
