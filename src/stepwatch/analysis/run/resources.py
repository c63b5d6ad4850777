"""What the readings of resources say: the CPU, memory and disk used, and the machine's speed."""

from collections.abc import Iterable

import numpy as np

from stepwatch.analysis.run.loop import Floats, Loop
from stepwatch.analysis.run.steps import mean_or_none
from stepwatch.analysis.schema.parts import Resources
from stepwatch.store.reader import StoredProcess

# What the fixed piece of work in each reading takes on the machine whose costs count as usual.
USUAL_REFERENCE_S = 14e-6
_MAX_FACTOR = 4.0  # either way. So small a piece of work is no guide to a machine that different
_LEAST_RUNNING = 0.01  # of the time. A wait is counted as it ends, and so may seem to fill it all


def summarise_resources(processes: list[StoredProcess]) -> Resources | None:
    series = [process.resources for process in processes if process.resources]
    if not series:
        return None
    samples = [sample for samples in series for sample in samples]
    ends = [(samples[0], samples[-1]) for samples in series]
    read_bytes = mean_or_none(_growth(first.read_bytes, last.read_bytes) for first, last in ends)
    return Resources(
        cpu_cores=mean_or_none(last.cores_since(first) for first, last in ends),
        worker_cpu_cores=mean_or_none(y.cores_since(x, "worker_cpu_s") for x, y in ends),
        memory_bytes=max(max(sample.memory_bytes, sample.high_water_bytes) for sample in samples),
        worker_memory_bytes=max(sample.worker_memory_bytes for sample in samples),
        workers=max(sample.workers for sample in samples),
        read_bytes=None if read_bytes is None else round(read_bytes),
        device_memory_bytes=_peak(sample.device_memory_bytes for sample in samples),
        device_reserved_bytes=_peak(sample.device_reserved_bytes for sample in samples),
        allocator_retries=_peak(last.allocator_retries for _, last in ends),
        device_utilization=mean_or_none(
            last.device_utilization_total / last.device_utilization_samples
            for _, last in ends
            if last.device_utilization_samples
        ),
        shared_memory_bytes=max(sample.shared_bytes for sample in samples),
        total_memory_bytes=_peak(
            x.total_bytes and max(x.total_bytes, x.high_water_bytes) for x in samples
        ),
    )


def _growth(first: int | None, last: int | None) -> int | None:
    return None if first is None or last is None else max(0, last - first)


def _peak(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def reference_times_s(process: StoredProcess, loop: Loop | None = None) -> Floats:
    """The fixed work's times: all, or those during the loop. Early releases took none."""
    times_ns = [
        each.reference_ns
        for each in process.resources
        if (each.reference_ns or 0) > 0
        and (not loop or loop.start_ns <= each.time_ns <= loop.end_ns)
    ]
    return np.array(times_ns, np.float64) / 1e9


def machine_slowness(process: StoredProcess) -> float:
    """What to multiply a usual cost of Python's or torch's overhead by. 1 if it was not measured.

    It says nothing of kernels, memory, disks or networks.
    """
    times_s = reference_times_s(process)
    if not len(times_s):
        return 1.0
    return float(np.clip(np.median(times_s) / USUAL_REFERENCE_S, 1 / _MAX_FACTOR, _MAX_FACTOR))


def growth_in_loop(process: StoredProcess, loop: Loop, total: str) -> float | None:
    """How much one of the running totals in the resource records grew during the loop."""
    known = [x for x in process.resources if getattr(x, total) is not None]
    if len(known) < 2:
        return None
    times, values = [x.time_ns for x in known], [getattr(x, total) for x in known]
    first, last = np.interp([loop.start_ns, loop.end_ns], times, values)
    return float(last - first)


def crowding(process: StoredProcess, loop: Loop, early: range, later: range) -> float:
    """How many times slower the later steps are for a longer wait for a core. At least 1."""
    known = {
        x.time_ns: x.thread_queued_s for x in process.resources if x.thread_queued_s is not None
    }
    if len(known) < 2:
        return 1.0
    times_ns, queued_s = np.array(sorted(known.items()), np.float64).T
    running = np.clip(1 - np.diff(queued_s) * 1e9 / np.diff(times_ns), _LEAST_RUNNING, 1)

    def slowness(steps: range) -> float:
        """A step that is outside the readings goes by the nearest."""
        starts_ns = loop.step_start_ns[steps.start : steps.stop]
        return float((1 / running[np.searchsorted(times_ns[1:-1], starts_ns, "right")]).mean())

    return max(1.0, slowness(later) / slowness(early))
