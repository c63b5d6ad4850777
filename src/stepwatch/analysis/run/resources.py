"""The CPU, memory and disk that the training processes used, from their first step on."""

from collections.abc import Iterable

from stepwatch.analysis.run.steps import mean_or_none
from stepwatch.analysis.schema.parts import Resources
from stepwatch.store.reader import StoredProcess
from stepwatch.store.records import ResourceReading

# The system counts CPU time in hundredths of a second, so a briefer interval gives no rate.
MIN_RATE_INTERVAL_NS = 250_000_000


def summarise_resources(processes: list[StoredProcess]) -> Resources | None:
    series = [process.resources for process in processes if process.resources]
    if not series:
        return None
    samples = [sample for samples in series for sample in samples]
    ends = [(samples[0], samples[-1]) for samples in series]
    read_bytes = mean_or_none(_growth(first.read_bytes, last.read_bytes) for first, last in ends)
    return Resources(
        cpu_cores=mean_or_none(cores_used(*pair, "cpu_s") for pair in ends),
        worker_cpu_cores=mean_or_none(cores_used(*pair, "worker_cpu_s") for pair in ends),
        memory_bytes=max(sample.memory_bytes for sample in samples),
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
    )


def cores_used(first: ResourceReading, last: ResourceReading, total: str) -> float | None:
    """How fast one of the totals of CPU time grew, unless the readings are too close to say."""
    interval_ns = last.time_ns - first.time_ns
    if interval_ns < MIN_RATE_INTERVAL_NS:
        return None
    return float(getattr(last, total) - getattr(first, total)) * 1e9 / interval_ns


def _growth(first: int | None, last: int | None) -> int | None:
    return None if first is None or last is None else max(0, last - first)


def _peak(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)
