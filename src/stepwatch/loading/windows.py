"""Reads the operator windows in a run folder, and keeps a summary beside each to read faster."""

from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from stepwatch.analysis.reports.one_trace import reduce_trace
from stepwatch.analysis.reports.traces import combine
from stepwatch.analysis.reports.windows import ReadWindow
from stepwatch.analysis.schema.trace import TraceReport
from stepwatch.analysis.trace.collectives import Calls, CollectiveSeries
from stepwatch.analysis.trace.job import ReducedTrace
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.loading.sources import TraceFile
from stepwatch.loading.traces import open_trace
from stepwatch.store.folder import summary_of
from stepwatch.store.reader import StoredRun
from stepwatch.store.records import storable
from stepwatch.system.package import __version__
from stepwatch.traces.errors import Unreadable

_StoredSummary = tuple[str, ReducedTrace, list[tuple[CollectiveSeries, list[list[int]]]]]


def open_window(path: Path) -> TraceData:
    """A window's whole trace. Raises Unreadable."""
    return open_trace(TraceFile(str(path), None))


def read_windows(run: StoredRun, by: str) -> list[ReadWindow]:
    return [
        ReadWindow(process.info.rank, record, reduced)
        for process in run.processes
        for record in process.windows
        if record.file_name and (reduced := read_window(process.window_path(record), by))
    ]


def report_on_windows(paths: list[Path], notes: list[str]) -> TraceReport:
    windows = list(filter(None, map(read_window, paths)))
    if not windows:
        raise OSError(f"the window was saved as {paths[0]}, but that can't be read")
    if len({tuple(step.number for step in each.summary.step_phases) for each in windows}) > 1:
        notes = [*notes, "Not all ranks read the request in time, so their steps differ."]
    return combine(windows, notes)


def write_summary(trace: Path, reduced: ReducedTrace) -> None:
    calls = [(series, [x.tolist() for x in each]) for series, each in reduced.collectives.items()]
    stored = (__version__, reduced._replace(collectives={}), calls)
    summary_of(trace).write_bytes(msgspec.msgpack.encode(stored))


def read_window(path: Path, by: str = "name") -> ReducedTrace | None:
    """A window's figures, or None if it is damaged or a newer one has replaced it."""
    reduced = _read_summary(path) if by == "name" else None
    try:
        reduced = reduced or reduce_trace(open_window(path), by)
    except Unreadable:
        return None
    return reduced._replace(summary=replace(reduced.summary, file=storable(str(path))))


def _read_summary(trace: Path) -> ReducedTrace | None:
    try:
        packed = summary_of(trace).read_bytes()
        version, reduced, calls = msgspec.msgpack.decode(packed, type=_StoredSummary)
        collectives = {series: Calls(*np.array(each, np.int64)) for series, each in calls}
    except (OSError, ValueError, TypeError, msgspec.DecodeError):
        return None
    is_current = version == __version__ and all(each.actions for each in reduced.findings)
    return reduced._replace(collectives=collectives) if is_current else None
