"""A process's memory, CPU and device use over time, for charts and exported timelines."""

import itertools
from typing import NamedTuple

from stepwatch.store.records import MIN_RATE_INTERVAL_NS, ResourceReading

_LEVELS = {
    "Memory": {"process": "memory_bytes", "loader workers": "worker_memory_bytes"},
    "Device memory": {"peak so far": "device_memory_bytes", "reserved": "device_reserved_bytes"},
}
_RATES = {"process": "cpu_s", "loader workers": "worker_cpu_s"}


class UsageSeries(NamedTuple):
    """The lines of one chart. A value holds for the interval that ends at its time."""

    title: str
    unit: str
    time_ns: list[int]
    lines: dict[str, list[float | None]]


def usage_of(records: list[ResourceReading]) -> list[UsageSeries]:
    spaced = records[:1]
    for record in records:
        if record.time_ns - spaced[-1].time_ns >= MIN_RATE_INTERVAL_NS:
            spaced.append(record)
    pairs = list(itertools.pairwise(spaced))
    ends = [later.time_ns for _, later in pairs]
    memory, device_memory = (
        UsageSeries(
            title,
            "bytes",
            [each.time_ns for each in records],
            {name: [getattr(each, key) for each in records] for name, key in keys.items()},
        )
        for title, keys in _LEVELS.items()
    )
    cores = {name: [_rate(*pair, key) for pair in pairs] for name, key in _RATES.items()}
    busy = {"utilisation": [_utilization(*pair) for pair in pairs]}
    found = (
        memory,
        UsageSeries("CPU", "cores", ends, cores),
        UsageSeries("Device", "share", ends, busy),
    )
    kept = (x._replace(lines=_not_empty(x.lines)) for x in (*found, device_memory))
    return [each for each in kept if each.lines]


def _not_empty(lines: dict[str, list[float | None]]) -> dict[str, list[float | None]]:
    return {name: values for name, values in lines.items() if any(values)}


def _rate(first: ResourceReading, last: ResourceReading, total: str) -> float | None:
    return round(max(0.0, last.cores_since(first, total) or 0.0), 3)


def _utilization(first: ResourceReading, last: ResourceReading) -> float | None:
    share = last.utilization_since(first)
    return None if share is None else round(share, 3)
