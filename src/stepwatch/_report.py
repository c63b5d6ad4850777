"""A report as Python users get it: the figures, and the ways to show them."""

from pathlib import Path
from typing import Any

import msgspec

from stepwatch._errors import InputError
from stepwatch.analysis.across.hang import Standing, with_hang
from stepwatch.analysis.report import Status
from stepwatch.analysis.run import Everyone, analyse
from stepwatch.analysis.run_report import RunReport
from stepwatch.analysis.stages import split_by_stage
from stepwatch.analysis.status import latest_call_status, run_status, training_processes
from stepwatch.record.launch import describe_launch
from stepwatch.render.terminal import as_text
from stepwatch.store.folder import rank_files, rank_of_file
from stepwatch.store.reader import StoredRun, read_launches, with_processes
from stepwatch.store.records import SANITY_CHECK, LaunchEnd, Settings

_MANY_RANKS = 16  # above which only a few are read in full


class Report(RunReport, frozen=True, kw_only=True):
    """Its attributes are the keys of `stepwatch report --json`."""

    def to_dict(self) -> dict[str, Any]:
        as_dict: dict[str, Any] = msgspec.to_builtins(self)
        return as_dict

    def __str__(self) -> str:
        return as_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def report_on(folders: list[Path], by: str = "name", stage: str | None = None) -> Report:
    run, files = read_launches(folders)
    _check_one_job(folders)
    everyone: dict[str, Everyone] = {}
    status: Status | None
    if len(ranks := set(map(rank_of_file, files))) > _MANY_RANKS:
        from stepwatch._run_ranks import read_many

        run, outline, standings, everyone = read_many(run, files, sorted(ranks))
        trainers = {each.info.id for each in standings}
        status = run_status(outline, [x for x in outline.processes if x.info.id in trainers])
    else:
        run = with_processes(run, files)
        standings = list(map(Standing.of, training_processes(run.processes)))
        in_stages = [each for each in run.processes if each.stages]
        status = run_status(run, in_stages) if in_stages else None

    stages = _chosen(split_by_stage(run), stage, run.folder)
    main, *others = (
        _on_one(part, by, name or None, latest_call_status(run, part) or status, everyone.get(name))
        for name, part in stages.items()
    )
    return _as_report(
        with_hang(msgspec.structs.replace(main, other_stages=list(others)), standings)
    )


def _check_one_job(folders: list[Path]) -> None:
    """Two runs of one script would pass for one that trained twice."""
    owners: dict[int, tuple[Path, set[str]]] = {}
    for folder in folders if len(folders) > 1 else ():
        files = rank_files(folder)
        names = {file.name for file in files}
        # Spawned loader workers may not know their rank, and take it to be 0.
        ranks = set(map(rank_of_file, files))
        for rank in ranks - {0} or ranks:
            other, others = owners.setdefault(rank, (folder, names))
            if names.isdisjoint(others):
                raise InputError(
                    f"{other} and {folder} both have rank {rank}, so they are not nodes of one "
                    "job. Report on each alone"
                )


def _chosen(stages: dict[str, StoredRun], stage: str | None, folder: Path) -> dict[str, StoredRun]:
    if stage is None:
        return stages
    if not stage or stage not in stages:
        names = ", ".join(filter(None, stages))
        known = f"Give one of {names}" if names else "It has none, as no trainer ran"
        raise InputError(f"{folder} has no stage {stage!r}. {known}")
    return {x: stages[x] for x in (stage, *[SANITY_CHECK] * (stage == "fit")) if x in stages}


def _on_one(
    run: StoredRun, by: str, stage: str | None, status: Status | None, everyone: Everyone | None
) -> Report:
    windows = []
    if any(process.windows for process in run.processes):
        from stepwatch._run_windows import read_windows

        windows = read_windows(run, by)
    return _as_report(msgspec.structs.replace(analyse(run, windows, status, everyone), stage=stage))


def _as_report(analysed: RunReport) -> Report:
    return Report(**msgspec.structs.asdict(analysed))


def disabled_report() -> Report:
    """The off switch must not break a script that reads its report."""
    launch = describe_launch([], None, Settings(), in_process=True)
    ended = msgspec.structs.replace(launch, end=LaunchEnd(launch.started_at, "complete"))
    notes = ["Nothing was recorded, since STEPWATCH_DISABLE is set."]
    return _as_report(
        msgspec.structs.replace(analyse(StoredRun(Path(), [ended], [], [])), notes=notes)
    )
