"""A process's levels of memory against its steps."""

import numpy as np

from stepwatch.analysis.run.loop import Floats, has
from stepwatch.analysis.run.memory.trend import Series
from stepwatch.store.memory_records import MemoryLevel
from stepwatch.store.reader import StoredProcess
from stepwatch.store.rows import RowFlag

SETTLED = 2  # steps, which allocate the gradients and the optimizer's state
_SETTLING = 10  # one part in so many of the steps, in readings that were not taken between steps


def size_of(level: MemoryLevel, is_on_device: bool) -> int:
    return level.device_bytes if is_on_device else level.host_bytes


def between_steps(process: StoredProcess) -> list[MemoryLevel]:
    return [each for each in process.memory_levels if not each.is_in_step]


def in_the_last_step(process: StoredProcess) -> list[MemoryLevel]:
    """Those since a step last ended, as in a long validation or in a loop that does not train."""
    last = max((each.step for each in process.memory_levels), default=0)
    return [each for each in process.memory_levels if each.is_in_step and each.step == last]


def series_of(levels: list[MemoryLevel], is_on_device: bool) -> Series:
    rows = sorted((x.time_ns, x.step, size_of(x, is_on_device)) for x in levels)
    time_ns, steps, size_bytes = np.array(rows, np.float64).reshape(-1, 3).T
    return Series(time_ns, np.maximum.accumulate(steps), size_bytes)


def steps_at(process: StoredProcess, time_ns: Floats) -> Floats | None:
    """The step in progress at these times. In a loop that does not train, the batch."""
    if len(levels := between_steps(process)) > SETTLED:
        known = series_of(levels, False)
        return np.asarray(np.interp(time_ns, known.time_ns, known.steps), np.float64)
    for flag in (RowFlag.MARKED, RowFlag.STEP, RowFlag.EVALUATION, RowFlag.REQUEST):
        for thread in process.threads.values():
            rows = thread.rows[has(thread.rows["flags"], flag)]
            if len(rows) or (flag == RowFlag.EVALUATION and thread.earlier_steps):
                is_merged = flag == RowFlag.EVALUATION  # a row then holds many batches
                counts = rows["batches"] if is_merged else np.ones(len(rows))
                ends_ns = rows["start_ns"] + rows["phase_ns"].sum(axis=1, dtype=np.float64)
                times_ns = np.concatenate([rows["start_ns"][:1], ends_ns])
                steps = thread.earlier_steps + np.concatenate([[0], np.cumsum(counts)])
                return np.interp(time_ns, times_ns, steps) if len(rows) else None
    return None


def from_readings(process: StoredProcess, field: str) -> Series | None:
    """For a run of an early release, which stored only the readings of resources."""
    closed_ns = [x.until_ns for x in process.windows if x.until_ns][:1]
    settled_ns = max([*closed_ns, *(each.until_ns for each in process.censuses)], default=0)
    readings = [x for x in process.resources if x.time_ns >= settled_ns]
    time_ns = np.array([each.time_ns for each in readings], np.float64)
    if not readings or (steps := steps_at(process, time_ns)) is None:
        return None
    used = np.array([getattr(each, field) or 0 for each in readings], np.float64)
    is_kept = (steps > SETTLED + steps[-1] // _SETTLING) & (steps < steps[-1])
    return Series(time_ns[is_kept], steps[is_kept], used[is_kept])
