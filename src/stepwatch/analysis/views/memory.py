"""The charts of a process's memory against its steps."""

from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.run.loop import Floats
from stepwatch.analysis.run.memory.limits import device_limit_of
from stepwatch.analysis.run.memory.series import series_of, steps_at
from stepwatch.analysis.schema.run import RunReport
from stepwatch.analysis.views.view import Chart
from stepwatch.store.reader import StoredProcess

_MAX_POINTS = 2000  # which bounds the page's size
_NEAR = 0.5  # of a limit, from which it is drawn. One that is far off would flatten the rest


def memory_charts(process: StoredProcess, report: RunReport) -> Iterator[Chart]:
    exhaustion = process.failure and process.failure.exhaustion
    levels = [*process.memory_levels, *([exhaustion.level] if exhaustion else [])]
    host, device = (series_of(levels, is_on_device) for is_on_device in (False, True))
    steps = host.steps if host.steps.any() else steps_at(process, host.time_ns)
    if steps is None or len(steps) < 2 or steps[-1] <= steps[0]:
        return
    kept = np.unique(np.linspace(0, len(steps) - 1, _MAX_POINTS).astype(int))
    places, time_ns = _spread_out(steps)[kept], host.time_ns[kept]

    def read(field: str) -> Floats:
        readings = process.resources
        values = [getattr(each, field) or 0 for each in readings]
        return np.asarray(np.interp(time_ns, [x.time_ns for x in readings] or [0], values or [0]))

    def chart(title: str, lines: dict[str, Floats], limit: int | None) -> Chart:
        if limit and max(each.max() for each in lines.values()) > _NEAR * limit:
            lines["limit"] = np.full(len(kept), float(limit))
        drawn = {name: each.round().tolist() for name, each in lines.items() if each.any()}
        marks = list(_marks(process, report, float(places[-1])))
        return Chart(title, "bytes", [], drawn, places.round(3).tolist(), marks)

    limits = [
        x.limit for x in process.resources if x.limit and x.limit.kind in ("cgroup", "machine")
    ]
    lines = {
        "held by the process": host.size_bytes[kept],
        "by its workers": read("worker_memory_bytes"),
    }
    yield chart("Memory", lines, limits[-1].size_bytes if limits else None)
    if device.size_bytes.any():
        limit = device_limit_of(process)
        lines = {"in tensors": device.size_bytes[kept], "reserved": read("device_reserved_bytes")}
        yield chart("Device memory", lines, limit.size_bytes if limit else None)


def _spread_out(steps: Floats) -> Floats:
    """Several levels in one step, as in a validation, share its width."""
    _, firsts, which, counts = np.unique(steps, True, True, True)
    places: Floats = steps + (np.arange(len(steps)) - firsts[which]) / counts[which]
    return np.maximum.accumulate(places)


def _marks(process: StoredProcess, report: RunReport, last: float) -> Iterator[tuple[float, str]]:
    own = [x for x in report.findings if x.rank in (None, process.info.rank)]
    for step in sorted({each.since_step for each in own if each.since_step is not None}):
        yield step, "growth starts"
    if report.failure and report.failure.rank == process.info.rank:
        yield last, "died"
