"""`stepwatch.load_trace()` and `report_traces()`, which open torch.profiler traces from Python."""

from __future__ import annotations

import os
from types import SimpleNamespace
from typing import Any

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
from stepwatch.system.package import stable_name
from stepwatch.traces.errors import Unreadable


@stable_name
class Trace:
    """One trace, held in memory as columns. Made by `load_trace()`.

    Each table is a dict of equally long columns, which pandas' and polars' DataFrame accept.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        source, *others = find_sources([os.fspath(path)])
        if others:
            raise InputError(
                f"{shown(os.fspath(path))} names {len(others) + 1:,} files. Give one, or use "
                "stepwatch.report_traces()"
            )
        try:
            self._subject = open_trace(source)
        except Unreadable as error:
            raise InputError(f"{source.name} {error}") from None
        self.path: str = source.name

    def report(self) -> TracesReport:
        report = combine([reduce_trace(self._subject)], [])
        return TracesReport._of(report, lambda: view_of(report, [detail_of(self._subject)]))

    def operators(
        self, by: str = "name", sort_by: str = "total_s", row_limit: int | None = None
    ) -> Table:
        """The operators' totals by "name", "shape", "stack" or "module", sorted by a column."""
        table_rows.check(by, sort_by, row_limit)
        rows = table_rows.arranged(operators.operator_table(self._subject, by), sort_by, row_limit)
        return tables.as_columns(rows, Operator)

    def modules(self) -> Table:
        return tables.as_columns(modules.module_table(self._subject), Module)

    def kernels(self) -> Table:
        return tables.as_columns(device.kernel_table(self._subject), Kernel)

    def steps(self) -> Table:
        return tables.steps(self._subject)

    def host_events(self) -> Table:
        return tables.host_events(self._subject)

    def device_events(self) -> Table:
        return tables.device_events(self._subject)

    def __getstate__(self) -> dict[str, Any]:
        # The rest is worked out from the columns, by classes that are free to change.
        return vars(self) | {"_subject": SimpleNamespace(columns=self._subject.columns)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _subject=TraceData(state["_subject"].columns))

    def __repr__(self) -> str:
        return f"stepwatch.load_trace({self.path!r})"


@stable_name
def load_trace(path: str | os.PathLike[str]) -> Trace:
    """Read one torch.profiler trace, from a path or URL. Raise ValueError if it is not one."""
    return Trace(path)


@stable_name
def report_traces(*paths: str | os.PathLike[str], by: str = "name") -> TracesReport:
    """Report on files, folders, patterns or URLs. Raise ValueError if none holds a trace."""
    table_rows.check(by)
    if not paths or not all(isinstance(each, str | os.PathLike) for each in paths):
        raise InputError("report_traces() takes one or more paths, as in report_traces(*paths)")
    sources = find_sources(os.fspath(each) for each in paths)
    return TracesReport._of(report_on_files(sources, by), lambda: report_with_view(sources, by)[1])
