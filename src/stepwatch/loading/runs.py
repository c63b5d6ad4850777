"""Reads a run's folders, and analyses each stage of it."""

from pathlib import Path
from typing import TYPE_CHECKING, Final, NamedTuple

from msgspec.structs import replace

from stepwatch.analysis.ranks.position import RankPosition
from stepwatch.analysis.reports.hang import with_hang
from stepwatch.analysis.reports.memory import with_memory
from stepwatch.analysis.reports.run import analyse
from stepwatch.analysis.reports.run_analysis import AllRanks, RunAnalysis
from stepwatch.analysis.run.death import first_death
from stepwatch.analysis.run.job_memory import JobMemory
from stepwatch.analysis.run.stages import split_by_stage
from stepwatch.analysis.run.status import latest_call_status, run_status, training_processes
from stepwatch.analysis.schema.parts import Status
from stepwatch.analysis.schema.run import RunReport
from stepwatch.store.folder import by_rank, rank_files
from stepwatch.store.reader import StoredRun, read_launches, read_processes, with_processes
from stepwatch.store.records import SANITY_CHECK
from stepwatch.system.errors import InputError

if TYPE_CHECKING:
    from stepwatch.loading.many_ranks import JobOverview

MANY_RANKS: Final = 16  # above which only a few are read in full


class LoadedRun(NamedTuple):
    """A run that has been read, with the analysis of each of its stages."""

    run: StoredRun
    stages: dict[str, RunAnalysis]  # the main one first
    status: Status | None
    positions: list[RankPosition]
    outline: StoredRun  # with every rank, if only in outline

    def only(self, stage: str | None) -> "LoadedRun":
        """The run with just this stage, or with all of them for None."""
        if stage is None:
            return self
        check_stage(stage, list(self.stages), self.run.folder)
        names = stage, *[SANITY_CHECK] * (stage == "fit")
        return self._replace(stages={x: self.stages[x] for x in names if x in self.stages})

    def report(self, by: str | None = "name") -> RunReport:
        """The report, with the windows' operators grouped `by`. With None, they are not read."""
        main, *others = (self._report_on(name, by) for name in self.stages)
        report = with_hang(replace(main, other_stages=others), self.positions)
        death = first_death(self.outline, self.status or report.status)
        return with_memory(report, JobMemory(self.outline.processes, death))

    def _report_on(self, name: str, by: str | None) -> RunReport:
        analysis, windows = self.stages[name], []
        if by and any(process.windows for process in analysis.run.processes):
            from stepwatch.loading.windows import read_windows  # and with it the trace reader

            windows = read_windows(analysis.run, by)
        status = latest_call_status(self.run, analysis.run) or self.status
        return replace(analyse(analysis, windows, status), stage=name or None)


def open_run(folders: list[Path]) -> LoadedRun:
    run, files = read_job(folders)
    if len(by_rank(files)) <= MANY_RANKS:
        return load_few_ranks(with_processes(run, *read_processes(files)))
    from stepwatch.loading.many_ranks import read_many  # and with it helper processes

    return load_many_ranks(read_many(run, files))


def load_few_ranks(run: StoredRun) -> LoadedRun:
    in_stages = [each for each in run.processes if each.stages]
    status = run_status(run, in_stages) if in_stages else None
    positions = list(map(RankPosition.of, training_processes(run.processes)))
    return LoadedRun(run, _analyse_stages(run, {}), status, positions, run)


def load_many_ranks(overview: "JobOverview") -> LoadedRun:
    run, outline, positions, all_ranks = overview
    trainers = {each.info.id for each in positions}
    status = run_status(outline, [x for x in outline.processes if x.info.id in trainers])
    return LoadedRun(run, _analyse_stages(run, all_ranks), status, positions, outline)


def _analyse_stages(run: StoredRun, all_ranks: dict[str, AllRanks]) -> dict[str, RunAnalysis]:
    return {
        name: RunAnalysis(part, all_ranks.get(name)) for name, part in split_by_stage(run).items()
    }


def read_job(folders: list[Path]) -> tuple[StoredRun, list[Path]]:
    """The run with no processes yet, and their files."""
    launched = read_launches(folders)
    # Two runs of one script would pass for one that trained twice.
    owners: dict[int, tuple[Path, set[str]]] = {}
    for folder in folders if len(folders) > 1 else ():
        files = rank_files(folder)
        names = {file.name for file in files}
        # Spawned loader workers may not know their rank, and take it to be 0.
        ranks = set(by_rank(files))
        for rank in ranks - {0} or ranks:
            other, others = owners.setdefault(rank, (folder, names))
            if names.isdisjoint(others):
                raise InputError(
                    f"{other} and {folder} both have rank {rank}, so they are not nodes of one "
                    "job. Take each alone, or use `stepwatch compare`"
                )
    return launched


def check_stage(stage: str, stages: list[str], folder: Path) -> None:
    if not stage or stage not in stages:
        names = ", ".join(filter(None, stages))
        known = f"Give one of {names}" if names else "It has none, as no trainer ran"
        raise InputError(f"{folder} has no stage {stage!r}. {known}")
