"""A report as Python users get it: the figures, and the ways to show them."""

from pathlib import Path
from typing import Any

import msgspec

from stepwatch.analysis.run import analyse
from stepwatch.analysis.run_report import RunReport
from stepwatch.record.launch import describe_launch
from stepwatch.render.terminal import as_text
from stepwatch.store.reader import StoredRun
from stepwatch.store.records import LaunchEnd, Settings


class Report(RunReport, frozen=True, kw_only=True):
    """Its attributes are the keys of `stepwatch report --json`."""

    def to_dict(self) -> dict[str, Any]:
        as_dict: dict[str, Any] = msgspec.to_builtins(self)
        return as_dict

    def __str__(self) -> str:
        return as_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def report_on(run: StoredRun, by: str = "name", **changes: Any) -> Report:
    windows = []
    if any(process.windows for process in run.processes):
        from stepwatch._run_windows import read_windows

        windows = read_windows(run, by)
    return Report(**msgspec.structs.asdict(analyse(run, windows)) | changes)


def disabled_report() -> Report:
    """The off switch must not break a script that reads its report."""
    launch = describe_launch([], None, Settings(), in_process=True)
    ended = msgspec.structs.replace(launch, end=LaunchEnd(launch.started_at, "complete"))
    notes = ["Nothing was recorded, since STEPWATCH_DISABLE is set."]
    return report_on(StoredRun(Path(), [ended], [], []), notes=notes)
