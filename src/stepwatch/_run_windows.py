"""Reads the windows in a run folder."""

from pathlib import Path

from msgspec.structs import replace

from stepwatch._trace_files import open_trace
from stepwatch.analysis.traces.combine import combine
from stepwatch.analysis.traces.report import TraceReport
from stepwatch.analysis.traces.summary import Reduced, reduce_trace
from stepwatch.analysis.windows import ReadWindow
from stepwatch.store.folder import WINDOWS_FOLDER
from stepwatch.store.reader import StoredRun
from stepwatch.store.records import storable
from stepwatch.traces.faults import Unreadable
from stepwatch.traces.sources import Source
from stepwatch.windows.summaries import read_summary


def read_windows(run: StoredRun, by: str) -> list[ReadWindow]:
    saved = [
        (process.info.rank, each, process.folder / WINDOWS_FOLDER / Path(each.file_name).name)
        for process in run.processes
        for each in process.windows
        if each.file_name
    ]
    return [
        ReadWindow(rank, record, reduced)
        for rank, record, path in saved
        if (reduced := read_window(path, by))
    ]


def read_window(path: Path, by: str = "name") -> Reduced | None:
    """None if it has been replaced by a newer one, or is damaged."""
    reduced = read_summary(path) if by == "name" else None
    try:
        reduced = reduced or reduce_trace(open_trace(Source(str(path), None)), by)
    except Unreadable:
        return None
    return reduced._replace(summary=replace(reduced.summary, file=storable(str(path))))


def report_on_windows(paths: list[Path], notes: list[str]) -> TraceReport:
    windows = list(filter(None, map(read_window, paths)))
    if not windows:
        raise OSError(f"the window was saved as {paths[0]}, but that can't be read")
    if len({tuple(step.number for step in each.summary.step_phases) for each in windows}) > 1:
        notes = [*notes, "Not all ranks read the request in time, so their steps differ."]
    return combine(windows, notes)
