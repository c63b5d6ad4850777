"""Opening torch.profiler traces from Python."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from stepwatch._errors import InputError

if TYPE_CHECKING:
    from stepwatch._trace_report import TracesReport
    from stepwatch.analysis.traces.report import TraceReport
    from stepwatch.analysis.traces.subject import Subject
    from stepwatch.analysis.views.view import View

Table = dict[str, Any]


class Trace:
    """One trace, held in memory as columns. Made by `load_trace()`.

    Each table is a dict of equally long columns, which pandas' and polars' DataFrame accept.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        from stepwatch._trace_files import open_trace
        from stepwatch.traces.faults import Unreadable
        from stepwatch.traces.locations import shown
        from stepwatch.traces.sources import find_sources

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
        from stepwatch._trace_report import TracesReport
        from stepwatch.analysis.traces.combine import combine
        from stepwatch.analysis.traces.summary import reduce_trace

        report = combine([reduce_trace(self._subject)], [])
        return TracesReport._of(report, lambda: _view_of(report, self._subject))

    def operators(
        self, by: str = "name", sort_by: str = "total_s", row_limit: int | None = None
    ) -> Table:
        """`by` is "name", "shape", "stack" or "module". `sort_by` is a column of numbers."""
        from stepwatch.analysis.traces import choices, operators, report, tables

        choices.check(by, sort_by, row_limit)
        rows = choices.arranged(operators.operator_table(self._subject, by), sort_by, row_limit)
        return tables.as_columns(rows, report.Operator)

    def modules(self) -> Table:
        from stepwatch.analysis.traces import modules, report, tables

        return tables.as_columns(modules.module_table(self._subject), report.Module)

    def kernels(self) -> Table:
        from stepwatch.analysis.traces import device, report, tables

        return tables.as_columns(device.kernel_table(self._subject), report.Kernel)

    def steps(self) -> Table:
        from stepwatch.analysis.traces import tables

        return tables.steps(self._subject)

    def host_events(self) -> Table:
        from stepwatch.analysis.traces import tables

        return tables.host_events(self._subject)

    def device_events(self) -> Table:
        from stepwatch.analysis.traces import tables

        return tables.device_events(self._subject)

    def __repr__(self) -> str:
        return f"stepwatch.load_trace({self.path!r})"


def load_trace(path: str | os.PathLike[str]) -> Trace:
    """Read one torch.profiler trace, from a path or URL. Raise ValueError if it is not one."""
    return Trace(path)


def report_traces(*paths: str | os.PathLike[str], by: str = "name") -> TracesReport:
    """Report on files, folders, patterns or URLs. Raise ValueError if none holds a trace."""
    from stepwatch._trace_files import report_on_files, report_with_view
    from stepwatch._trace_report import TracesReport
    from stepwatch.analysis.traces import choices
    from stepwatch.traces.sources import find_sources

    choices.check(by)
    if not paths or not all(isinstance(each, str | os.PathLike) for each in paths):
        raise InputError("report_traces() takes one or more paths, as in report_traces(*paths)")
    sources = find_sources(os.fspath(each) for each in paths)
    return TracesReport._of(report_on_files(sources, by), lambda: report_with_view(sources, by)[1])


def _view_of(report: TraceReport, subject: Subject) -> View:
    from stepwatch.analysis.views.traces import detail_of, view_of

    return view_of(report, [detail_of(subject)])
