"""Reads a run of many ranks one rank at a time, in parallel, and keeps a digest of each."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from stepwatch.analysis.ranks.comparison import RankComparison
from stepwatch.analysis.ranks.position import RankPosition
from stepwatch.analysis.ranks.summary import RankSummary
from stepwatch.analysis.reports.run_analysis import AllRanks, RunAnalysis
from stepwatch.analysis.run.stages import split_by_stage
from stepwatch.analysis.run.status import training_processes
from stepwatch.store.folder import by_rank
from stepwatch.store.reader import StoredProcess, StoredRun, read_processes
from stepwatch.store.records import SpanTotals, add_spans
from stepwatch.system.helper_processes import HelperDied, OnProgress, map_in_processes
from stepwatch.system.limits import Limits

_READ_WHOLE, _MAX_PROCESSES, _FILES_FOR_A_PROCESS = 8, 16, 64


class JobOverview(NamedTuple):
    run: StoredRun  # with a few ranks read whole
    outline: StoredRun  # with all of them
    standings: list[RankPosition]
    everyone: dict[str, AllRanks]  # by stage


@dataclass
class _Stage:
    digests: list[RankSummary] = field(default_factory=list)
    spans: dict[str, SpanTotals] = field(default_factory=dict)
    trainers: list[StoredProcess] = field(default_factory=list)


@dataclass
class RankSurvey:
    """Its processes have lost their rows, samples and spans."""

    stages: dict[str, _Stage] = field(default_factory=dict)
    processes: list[StoredProcess] = field(default_factory=list)
    standings: list[RankPosition] = field(default_factory=list)
    unreadable_files: list[str] = field(default_factory=list)

    def add(self, other: "RankSurvey") -> None:
        for name, stage in other.stages.items():
            own = self.stages.setdefault(name, _Stage())
            own.digests += stage.digests
            own.trainers += stage.trainers
            add_spans(own.spans, list(stage.spans.values()))
        self.processes += other.processes
        self.standings += other.standings
        self.unreadable_files += other.unreadable_files


def read_many(run: StoredRun, files: list[Path]) -> JobOverview:
    groups = by_rank(files)

    def read(ranks: list[int]) -> list[StoredProcess]:
        return read_processes([path for rank in ranks for path in groups.get(rank, ())])[0]

    return overview_of(run, _surveys(list(groups.values())), read)


def overview_of(
    run: StoredRun, surveys: Iterable[RankSurvey], read: Callable[[list[int]], list[StoredProcess]]
) -> JobOverview:
    survey = RankSurvey()
    for each in surveys:
        survey.add(each)
    outline = replace(
        run,
        processes=survey.processes,
        unreadable_files=run.unreadable_files + survey.unreadable_files,
    )
    everyone = {
        name: AllRanks(RankComparison(stage.digests), stage.spans, stage.trainers, outline)
        for name, stage in survey.stages.items()
    }
    chosen = {x for each in everyone.values() for x in each.comparison.telling_ranks(_READ_WHOLE)}
    processes = read(sorted(chosen) or [each.info.rank for each in survey.processes[:1]])
    return JobOverview(replace(run, processes=processes), outline, survey.standings, everyone)


def _surveys(groups: list[list[Path]]) -> Iterator[RankSurvey]:
    count = min(
        int(Limits().cores() or 1), _MAX_PROCESSES, sum(map(len, groups)) // _FILES_FOR_A_PROCESS
    )
    if count < 2:
        yield from (survey_rank(files, lambda amount: None) for files in groups)
        return
    results = map_in_processes(survey_rank, groups, count, lambda amount: None)
    for files, result in zip(groups, results, strict=True):
        lost = RankSurvey(unreadable_files=[each.name for each in files])
        yield lost if isinstance(result, HelperDied) else result


def survey_rank(files: list[Path], on_progress: OnProgress) -> RankSurvey:
    processes, unreadable = read_processes(files)
    return replace(survey_of(processes), unreadable_files=unreadable)


def survey_of(processes: list[StoredProcess]) -> RankSurvey:
    """Those of one rank."""
    survey = RankSurvey(processes=list(map(_in_outline, processes)))
    survey.standings = list(map(RankPosition.of, training_processes(processes)))
    if processes:
        for name, part in split_by_stage(StoredRun(processes[0].folder, [], processes, [])).items():
            study = RunAnalysis(part)
            trainers = list(map(_in_outline, study.ranks.trainers))
            stage = survey.stages[name] = _Stage(study.digests, {}, trainers)
            for each in part.processes:
                add_spans(stage.spans, list(each.spans.values()))
    return survey


def _in_outline(process: StoredProcess) -> StoredProcess:
    kept = ("notes", "signal", "end", "unread_bytes", "worker", "resources", "folder")
    fields = {name: getattr(process, name) for name in kept}
    return StoredProcess(process.info, process.file_name, process.modified_at, **fields)
