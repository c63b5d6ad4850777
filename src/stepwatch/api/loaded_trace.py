"""The work behind `api/trace.py`, kept apart so that `import stepwatch` loads none of it."""

import os
from collections.abc import Callable

from stepwatch.analysis.reports.one_trace import reduce_trace
from stepwatch.analysis.reports.traces import combine
from stepwatch.analysis.schema.trace import Kernel, Module, Operator
from stepwatch.analysis.trace import device, modules, operators, table_rows, tables
from stepwatch.analysis.trace.tables import Table
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.analysis.views.traces import detail_of, view_of
from stepwatch.api.reports import TracesReport
from stepwatch.loading.sources import find_sources
from stepwatch.loading.traces import open_trace, report_on_files, report_with_view
from stepwatch.system.errors import InputError
from stepwatch.system.locations import shown
from stepwatch.traces.columns import TraceColumns
from stepwatch.traces.errors import Unreadable

_TABLES: dict[str, Callable[[TraceData], Table]] = {
    "modules": lambda data: tables.as_columns(modules.module_table(data), Module),
    "kernels": lambda data: tables.as_columns(device.kernel_table(data), Kernel),
    "steps": tables.steps,
    "host_events": tables.host_events,
    "device_events": tables.device_events,
}


class LoadedTrace:
    """One trace's columns, with the report and the tables that are worked out from them."""

    def __init__(self, columns: TraceColumns) -> None:
        self.data = TraceData(columns)

    def report(self) -> TracesReport:
        report = combine([reduce_trace(self.data)], [])
        return TracesReport._of(report, lambda: view_of(report, [detail_of(self.data)]))

    def operators(self, by: str, sort_by: str, row_limit: int | None) -> Table:
        table_rows.check(by, sort_by, row_limit)
        rows = table_rows.arranged(operators.operator_table(self.data, by), sort_by, row_limit)
        return tables.as_columns(rows, Operator)

    def table(self, name: str) -> Table:
        return _TABLES[name](self.data)


def read_one(path: str) -> tuple[LoadedTrace, str]:
    """The trace, and its file's name."""
    source, *others = find_sources([path])
    if others:
        raise InputError(
            f"{shown(path)} names {len(others) + 1:,} files. Give one, or use "
            "stepwatch.report_traces()"
        )
    try:
        return LoadedTrace(open_trace(source).columns), source.name
    except Unreadable as error:
        raise InputError(f"{source.name} {error}") from None


def report_on_paths(paths: tuple[str | os.PathLike[str], ...], by: str) -> TracesReport:
    table_rows.check(by)
    if not paths or not all(isinstance(each, str | os.PathLike) for each in paths):
        raise InputError("report_traces() takes one or more paths, as in report_traces(*paths)")
    sources = find_sources(os.fspath(each) for each in paths)
    return TracesReport._of(report_on_files(sources, by), lambda: report_with_view(sources, by)[1])
