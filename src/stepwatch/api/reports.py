"""The reports on runs and on traces, as Python users get them."""

import functools
import html
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec.structs import replace

from stepwatch.analysis.reports.run import analyse
from stepwatch.analysis.reports.run_analysis import RunAnalysis
from stepwatch.analysis.schema.run import RunReport
from stepwatch.analysis.schema.trace import TraceReport
from stepwatch.loading.runs import open_run
from stepwatch.record.lifecycle.launch import describe_launch
from stepwatch.render.terminal.run import run_text
from stepwatch.render.terminal.traces import trace_text
from stepwatch.store.reader import StoredRun
from stepwatch.store.records import LaunchEnd, Settings
from stepwatch.system.errors import InputError
from stepwatch.system.stderr import write_stderr

if TYPE_CHECKING:
    from stepwatch.analysis.schema.trace import TraceSummary
    from stepwatch.analysis.views.view import View

_Shown = TypeVar("_Shown", bound="ReportMethods")


class ReportMethods:
    """The methods that both kinds of report have: as a dict, as a page, and in a notebook.

    A report holds no steps or stacks, so its page reads those when it is drawn.
    """

    __slots__ = ()

    @classmethod
    def _of(cls: type[_Shown], figures: msgspec.Struct, read_view: Callable[[], Any]) -> _Shown:
        report = cls(**msgspec.structs.asdict(figures))
        vars(report)["_read_view"] = read_view
        return report

    def to_dict(self) -> dict[str, Any]:
        as_dict: dict[str, Any] = msgspec.to_builtins(self)
        return as_dict

    def to_html(self) -> str:
        """The page, as `stepwatch report --html` writes it."""
        try:
            view = vars(self).get("_read_view", lambda: None)()
        except (OSError, ValueError):  # the files have gone, and the tables are still right
            view = None
        return self._page(view)

    def _page(self, view: Any) -> str:
        raise NotImplementedError

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        # In a frame, so that its styles and the notebook's leave each other alone.
        return (
            '<div><iframe title="stepwatch report" sandbox="allow-scripts" '
            'style="width:100%;height:720px;border:0;resize:vertical" '
            f'srcdoc="{html.escape(self.to_html())}"></iframe></div>'
        )


class Report(ReportMethods, RunReport, frozen=True, kw_only=True, dict=True):
    """The report on a run. Its attributes are the keys of `stepwatch report --json`."""

    def __str__(self) -> str:
        return run_text(self)

    def _print(self) -> None:
        write_stderr(run_text(self, sys.stderr) + "\n")

    def _page(self, view: "dict[str, View] | None") -> str:
        from stepwatch.render.page import run_page  # which loads Jinja

        return run_page(self, view or {})


def report_on(folders: list[Path], stage: str | None = None) -> Report:
    return _as_report(folders, open_run(folders).only(stage).report())


def _as_report(folders: list[Path], figures: RunReport) -> Report:
    others: list[RunReport] = [_as_report(folders, each) for each in figures.other_stages]
    views = functools.partial(_views, folders, figures)
    return Report._of(replace(figures, other_stages=others), views)


def _views(folders: list[Path], report: RunReport) -> "dict[str, View]":
    from stepwatch.analysis.views.run import views_of  # which only a page needs

    opened = open_run(folders)
    return views_of(opened.run, opened.stages, report)


def empty_report(cause: str) -> Report:
    """The report of a profiler that was switched off or has failed, so that the script goes on."""
    launch = describe_launch([], None, Settings(), in_process=True)
    ended = replace(launch, end=LaunchEnd(launch.started_at, "complete"))
    notes = [f"Nothing was recorded, since {cause}."]
    return Report._of(
        replace(analyse(RunAnalysis(StoredRun(Path(), [ended], [], []))), notes=notes), dict
    )


class TracesReport(ReportMethods, TraceReport, frozen=True, kw_only=True, dict=True):
    """The report on traces. Its attributes are the keys of `stepwatch report --json`."""

    def table(self, name: str) -> dict[str, Any]:
        """One of the report's lists as columns, with the file and rank of each row."""
        from stepwatch.analysis.trace import tables  # which a report on a run does without

        if name not in tables.NAMES:
            raise InputError(f"there is no table {name!r}. Give one of {', '.join(tables.NAMES)}")
        return tables.of_report(self, name)

    def __str__(self) -> str:
        return trace_text(self, self._total())

    def _total(self) -> "TraceSummary":
        from stepwatch.analysis.trace.totals import total_of  # as in `table`

        return total_of(self.traces)

    def _page(self, view: "View | None") -> str:
        from stepwatch.render.page import trace_page  # which loads Jinja

        return trace_page(self, self._total(), view)
