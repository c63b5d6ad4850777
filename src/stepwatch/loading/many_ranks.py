"""Reads a run of many ranks one rank at a time, in parallel, and keeps a summary of each."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from stepwatch.analysis.ranks.job import RankComparison
from stepwatch.analysis.ranks.position import RankPosition
from stepwatch.analysis.ranks.summary import RankSummary
from stepwatch.analysis.reports.run_analysis import AllRanks, RunAnalysis
from stepwatch.analysis.run.stages import split_by_stage
from stepwatch.analysis.run.status import training_processes
from stepwatch.store.folder import by_rank
from stepwatch.store.reader import StoredProcess, StoredRun, read_processes, with_processes
from stepwatch.store.records import SpanTotals, add_spans
from stepwatch.system.helper_processes import HelperDied, OnProgress, map_in_processes
from stepwatch.system.limits import Limits

_READ_WHOLE = 8  # ranks, which bounds the memory whatever the job's size
_FILES_FOR_A_PROCESS = 64  # with fewer, starting a helper process costs more than it saves


class JobOverview(NamedTuple):
    """A job of many ranks: a summary of each, and a few of them in full."""

    run: StoredRun  # with a few ranks read whole
    outline: StoredRun  # with all of them
    positions: list[RankPosition]
    all_ranks: dict[str, AllRanks]  # by stage


@dataclass
class _StageSurvey:
    """What is kept of one stage of the ranks."""

    summaries: list[RankSummary] = field(default_factory=list)
    spans: dict[str, SpanTotals] = field(default_factory=dict)
    trainers: list[StoredProcess] = field(default_factory=list)


@dataclass
class RankSurvey:
    """What is kept of some ranks. Its processes have lost their rows, samples and spans."""

    stages: dict[str, _StageSurvey] = field(default_factory=dict)
    processes: list[StoredProcess] = field(default_factory=list)
    positions: list[RankPosition] = field(default_factory=list)
    unreadable_files: list[str] = field(default_factory=list)

    def add(self, other: "RankSurvey") -> None:
        for name, stage in other.stages.items():
            own = self.stages.setdefault(name, _StageSurvey())
            own.summaries += stage.summaries
            own.trainers += stage.trainers
            add_spans(own.spans, list(stage.spans.values()))
        self.processes += other.processes
        self.positions += other.positions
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
    outline = with_processes(run, survey.processes, survey.unreadable_files)
    all_ranks = {
        name: AllRanks(RankComparison(stage.summaries), stage.spans, stage.trainers, outline)
        for name, stage in survey.stages.items()
    }
    chosen = {x for each in all_ranks.values() for x in each.comparison.telling_ranks(_READ_WHOLE)}
    processes = read(sorted(chosen) or [each.info.rank for each in survey.processes[:1]])
    return JobOverview(replace(run, processes=processes), outline, survey.positions, all_ranks)


def _surveys(groups: list[list[Path]]) -> Iterator[RankSurvey]:
    worthwhile = sum(map(len, groups)) // _FILES_FOR_A_PROCESS
    results = map_in_processes(survey_rank, groups, min(int(Limits().cores()), worthwhile))
    for files, result in zip(groups, results, strict=True):
        lost = RankSurvey(unreadable_files=[each.name for each in files])
        yield lost if isinstance(result, HelperDied) else result


def survey_rank(files: list[Path], on_progress: OnProgress) -> RankSurvey:
    processes, unreadable = read_processes(files)
    return replace(survey_of(processes), unreadable_files=unreadable)


def survey_of(processes: list[StoredProcess]) -> RankSurvey:
    """The survey of one rank's processes."""
    survey = RankSurvey(processes=list(map(_in_outline, processes)))
    survey.positions = list(map(RankPosition.of, training_processes(processes)))
    if processes:
        for name, part in split_by_stage(StoredRun(processes[0].folder, [], processes, [])).items():
            analysis = RunAnalysis(part)
            trainers = list(map(_in_outline, analysis.ranks.trainers))
            stage = survey.stages[name] = _StageSurvey(analysis.summaries, {}, trainers)
            for each in part.processes:
                add_spans(stage.spans, list(each.spans.values()))
    return survey


def _in_outline(process: StoredProcess) -> StoredProcess:
    kept = ("notes", "signal", "end", "unread_bytes", "worker", "resources", "folder")
    of_memory = (
        "memory_levels",
        "holder_searches",
        "dataset_objects",
        "memory_uses",
        "piled_hooks",
    )
    fields = {name: getattr(process, name) for name in (*kept, *of_memory, "failure")}
    fields["stages"] = [(stage, {}) for stage, _ in process.stages]
    return StoredProcess(process.info, process.file_name, process.modified_at, **fields)
