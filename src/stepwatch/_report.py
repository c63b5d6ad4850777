"""A report as Python users get it: the figures, and the ways to show them."""

from pathlib import Path
from typing import Any

import msgspec

from stepwatch._errors import InputError
from stepwatch.analysis.report import Status
from stepwatch.analysis.run import analyse
from stepwatch.analysis.run_report import RunReport
from stepwatch.analysis.stages import split_by_stage
from stepwatch.analysis.status import run_status
from stepwatch.record.launch import describe_launch
from stepwatch.render.terminal import as_text
from stepwatch.store.reader import StoredRun
from stepwatch.store.records import SANITY_CHECK, LaunchEnd, Settings


class Report(RunReport, frozen=True, kw_only=True):
    """Its attributes are the keys of `stepwatch report --json`."""

    def to_dict(self) -> dict[str, Any]:
        as_dict: dict[str, Any] = msgspec.to_builtins(self)
        return as_dict

    def __str__(self) -> str:
        return as_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def report_on(run: StoredRun, by: str = "name", stage: str | None = None) -> Report:
    stages = split_by_stage(run)
    if stage is not None and (not stage or stage not in stages):
        names = ", ".join(filter(None, stages))
        known = f"Give one of {names}" if names else "It has none, as no trainer ran"
        raise InputError(f"{run.folder} has no stage {stage!r}. {known}")
    status = None
    if any(each.stages for each in run.processes):
        status = run_status(run, [each for each in run.processes if each.stages])
    if stage:
        stages = {x: stages[x] for x in (stage, *[SANITY_CHECK] * (stage == "fit")) if x in stages}
    main, *others = (_on_one(part, by, name or None, status) for name, part in stages.items())
    return msgspec.structs.replace(main, other_stages=others)


def _on_one(run: StoredRun, by: str, stage: str | None, status: Status | None) -> Report:
    windows = []
    if any(process.windows for process in run.processes):
        from stepwatch._run_windows import read_windows

        windows = read_windows(run, by)
    analysed = msgspec.structs.replace(analyse(run, windows, status), stage=stage)
    return Report(**msgspec.structs.asdict(analysed))


def disabled_report() -> Report:
    """The off switch must not break a script that reads its report."""
    launch = describe_launch([], None, Settings(), in_process=True)
    ended = msgspec.structs.replace(launch, end=LaunchEnd(launch.started_at, "complete"))
    notes = ["Nothing was recorded, since STEPWATCH_DISABLE is set."]
    return msgspec.structs.replace(report_on(StoredRun(Path(), [ended], [], [])), notes=notes)
