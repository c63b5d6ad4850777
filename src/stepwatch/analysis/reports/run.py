"""A stored run, analysed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from stepwatch.analysis.findings.input import KIND as INPUT
from stepwatch.analysis.findings.slowdown import KIND as SLOWDOWN
from stepwatch.analysis.reports.diagnosis import diagnose
from stepwatch.analysis.reports.memory import memory_of
from stepwatch.analysis.reports.ranks import with_ranks
from stepwatch.analysis.reports.run_analysis import RunAnalysis
from stepwatch.analysis.reports.trainings import summarise_trainings
from stepwatch.analysis.run.bound import bound_of, critical_s, on_the_host
from stepwatch.analysis.run.functions import hottest, hottest_in_workers
from stepwatch.analysis.run.model.summary import model_notes, summarise_model
from stepwatch.analysis.run.notes import census_notes, collect_notes
from stepwatch.analysis.run.phases import busy_share, mean_phases, summarise_phases
from stepwatch.analysis.run.rank_loops import RankLoops
from stepwatch.analysis.run.resources import summarise_resources
from stepwatch.analysis.run.rollouts import environment_of, generation_of
from stepwatch.analysis.run.spans import summarise_spans
from stepwatch.analysis.run.status import run_status
from stepwatch.analysis.run.steps import mean_or_none, mean_step_s, mean_steps, summarise_steps
from stepwatch.analysis.schema.parts import ProfileFile, RunInfo, Status
from stepwatch.analysis.schema.run import RunReport
from stepwatch.store.reader import StoredProcess, StoredRun
from stepwatch.store.records import storable

if TYPE_CHECKING:
    from stepwatch.analysis.reports.windows import ReadWindow


def analyse(
    analysis: RunAnalysis, windows: "Sequence[ReadWindow]" = (), status: Status | None = None
) -> RunReport:
    """`status` is given for a part of a run, as that of the whole."""
    run, all_ranks, ranks, steady = analysis.run, analysis.all_ranks, analysis.ranks, analysis.paced
    trainers, devices, training_loops = analysis.trainers, analysis.devices, analysis.training_loops
    status = status or run_status(run, trainers)
    functions, lines = hottest(training_loops, len(ranks.ranks), analysis.setups)
    worker_functions, worker_lines = hottest_in_workers([x.workers for x in training_loops])
    diagnosis = diagnose(training_loops, analysis.sweep)
    notes = collect_notes(run, ranks, devices, status, all_ranks.outline if all_ranks else run)
    notes += diagnosis.notes
    count = max(1, len(ranks.ranks))
    if all_ranks and (summaries := all_ranks.comparison.summaries):
        notes.append(
            f"Functions, windows and the findings on single ranks come from {count:,} of the "
            f"{len(summaries):,} ranks, any straggler among them."
        )
        count, spans, measured = len(summaries), [all_ranks.spans], all_ranks.trainers
        phases = mean_phases([each.phases for each in summaries])
        steps = mean_steps([each.steps for each in summaries])
        parts_s = [each.critical_s for each in summaries]
    else:
        spans, measured = [each.spans for each in run.processes], trainers
        phases = summarise_phases(ranks.ranks, devices, sum(x.total_s for x in analysis.setups))
        steps = summarise_steps(ranks.ranks, steady.ranks)
        parts_s = [critical_s(each.loop, each.device) for each in training_loops]
        parts_s += [on_the_host(each.total_s) for each in analysis.setups]
    first_rank = ranks.ranks[0] if ranks.ranks else []
    first_paced = steady.ranks[0] if steady.ranks else []
    inputs = [each for each in diagnosis.findings if each.kind == INPUT.name]
    model = next(filter(None, (each.model for each in training_loops)), None)
    peak_flops = next((each.settings.windows.peak_flops for each in run.launches), None)
    slows_down = any(each.kind == SLOWDOWN.name for each in diagnosis.findings)
    notes += model_notes(model, slows_down) if model else census_notes(trainers)
    report = RunReport(
        status=status,
        ranks=count,
        attempts=1 + max((each.info.attempt for each in trainers), default=0),
        startup_s=_startup_s(run, ranks),
        loop_s=sum(phase.total_s for phase in phases.values()),
        bound=bound_of(parts_s, inputs) if diagnosis.is_judged else None,
        device_busy_share=busy_share(phases),
        steps=steps,
        phases=phases,
        model=summarise_model(model, peak_flops, slows_down) if model else None,
        trainings=summarise_trainings(analysis, diagnosis),
        environment=environment_of(first_paced) or environment_of(first_rank),
        generation=generation_of(first_paced),
        spans=summarise_spans(spans, devices),
        resources=summarise_resources(measured),
        memory=memory_of(analysis),
        verdict=diagnosis.verdict,
        findings=diagnosis.findings,
        functions=functions,
        lines=lines,
        worker_functions=worker_functions,
        worker_lines=worker_lines,
        function_profiles=[
            ProfileFile(each.span, x.info.rank, storable(str(x.folder / each.file_name)))
            for x in run.processes
            for each in x.function_profiles
        ],
        notes=notes,
        run=_describe(run, trainers[0] if trainers else None),
    )
    if analysis.comparison:
        report = with_ranks(report, analysis.comparison, training_loops, diagnosis)
    if not any(process.windows for process in run.processes):
        return report
    from stepwatch.analysis.reports.windows import with_windows  # and with it trace analysis

    step_s = mean_step_s([each.loop for each in steady.loops])
    return with_windows(report, run, list(windows), ranks.loops, step_s, diagnosis.is_judged)


def _startup_s(run: StoredRun, ranks: RankLoops) -> float:
    """From the start of the command or block. A run that never reached a loop was all start-up."""
    if not ranks.ranks:
        return max((x.end.at - x.started_at for x in run.launches if x.end), default=0.0)
    startups = []
    for first, *_ in ranks.ranks:
        info = first.process.info
        launched_at = [
            x.started_at
            for x in run.launches
            if x.owner.host == info.id.host and (x.is_in_place or x.owner != info.id)
        ]
        waited_s = info.started_at - max(
            (at for at in launched_at if at <= info.started_at), default=info.started_at
        )
        startups.append(waited_s + first.startup_s)
    return mean_or_none(startups) or 0.0


def _describe(run: StoredRun, trainer: StoredProcess | None) -> RunInfo:
    launch = run.launches[0] if run.launches else None
    origin = launch or run.processes[0].info
    return RunInfo(
        path=storable(str(run.folder)),
        command=launch.command if launch else [],
        host=launch.owner.host if launch else run.processes[0].info.id.host,
        started_at=origin.started_at,
        git_commit=launch.git_commit if launch else None,
        versions=origin.versions | (trainer.info.versions if trainer else {}),
        environment=launch.environment if launch else {},
        exit_code=launch.end.exit_code if launch and launch.end else None,
        core=trainer.info.core if trainer else None,
    )
