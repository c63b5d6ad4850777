"""A report on a run as Python users get it."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stepwatch._shown import Shown
from stepwatch._stages import open_run
from stepwatch.analysis.run import analyse
from stepwatch.analysis.run_report import RunReport
from stepwatch.analysis.study import Study
from stepwatch.record.launch import describe_launch
from stepwatch.render.terminal import as_text
from stepwatch.store.reader import StoredRun
from stepwatch.store.records import LaunchEnd, Settings

if TYPE_CHECKING:
    from stepwatch.analysis.views.view import View


class Report(Shown, RunReport, frozen=True, kw_only=True, dict=True):
    """Its attributes are the keys of `stepwatch report --json`."""

    def __str__(self) -> str:
        return as_text(self)

    def _page(self, view: "dict[str, View] | None") -> str:
        from stepwatch.render.page import run_page

        return run_page(self, view or {})


def report_on(folders: list[Path], stage: str | None = None) -> Report:
    figures = open_run(folders).only(stage).report()
    return _as_report(folders, figures)


def _as_report(folders: list[Path], figures: RunReport) -> Report:
    others: list[RunReport] = [_as_report(folders, each) for each in figures.other_stages]
    views = functools.partial(_views, folders, figures)
    return Report._of(replace(figures, other_stages=others), views)


def _views(folders: list[Path], report: RunReport) -> "dict[str, View]":
    from stepwatch.analysis.views.run import views_of

    return views_of(open_run(folders).stages, report)


def empty_report(cause: str) -> Report:
    """Neither the off switch nor a fault of ours may break a script that reads its report."""
    launch = describe_launch([], None, Settings(), in_process=True)
    ended = replace(launch, end=LaunchEnd(launch.started_at, "complete"))
    notes = [f"Nothing was recorded, since {cause}."]
    return Report._of(
        replace(analyse(Study(StoredRun(Path(), [ended], [], []))), notes=notes), dict
    )
