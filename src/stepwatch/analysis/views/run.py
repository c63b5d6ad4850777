"""The charts of a run's page."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from msgspec.structs import replace

from stepwatch.analysis.reports.run_analysis import RunAnalysis
from stepwatch.analysis.reports.settings import is_inference, is_stepless, settings_of
from stepwatch.analysis.run.device.times import DeviceTimes, on_devices
from stepwatch.analysis.run.loop import Floats
from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.analysis.run.rank_loops import Rank, RankLoops
from stepwatch.analysis.run.samples import Samples, loop_samples
from stepwatch.analysis.run.step_timelines import (
    NamedInterval,
    StepTimelines,
    lanes_of,
    since,
    span_calls,
)
from stepwatch.analysis.run.steps import warmup_count
from stepwatch.analysis.schema.run import RunReport, shown_stages
from stepwatch.analysis.views import stacks
from stepwatch.analysis.views.memory import memory_charts
from stepwatch.analysis.views.stacks import Cut, Stacks, flame_of
from stepwatch.analysis.views.steps import MAX_TRACKS, heat_of, steps_view
from stepwatch.analysis.views.trainings import chart_marks
from stepwatch.analysis.views.usage import usage_of
from stepwatch.analysis.views.view import (
    Chart,
    FlameChoice,
    Heat,
    StepDetail,
    StepsChart,
    Track,
    View,
)
from stepwatch.store.reader import StoredProcess, StoredRun
from stepwatch.store.rows import PHASES

_MAX_NODES = 4000  # in a flame graph, which bounds the page's size
_MAX_NODES_IN_A_STEP = 60  # fewer, since many steps have a flame graph
_SHARE_OF_OTHER_STAGES = 0.25  # of the main stage's room on the page, which the others share
_MIN_NODES = 200  # that a flame graph may have, however many stages there are


def views_of(
    run: StoredRun, analyses: dict[str, RunAnalysis], report: RunReport
) -> dict[str, View]:
    """What the page draws for each stage, by its name."""
    main, *others = shown_stages(report)
    shares = [1.0] + [_SHARE_OF_OTHER_STAGES / max(1, len(others))] * len(others)
    return {
        name: _view_of(analyses[name], each, share, run if each is main else None)
        for each, share in zip((main, *others), shares, strict=True)
        if (name := each.stage or "") in analyses
    }


def _view_of(
    analysis: RunAnalysis, report: RunReport, share: float, whole: StoredRun | None
) -> View:
    return View(
        tracks=list(_tracks(analysis, report, share, whole)),
        flames=list(_flames(analysis, report, max(_MIN_NODES, round(_MAX_NODES * share)))),
        heat=_heat(analysis),
        settings=settings_of(analysis, report),
    )


def _tracks(
    analysis: RunAnalysis, report: RunReport, share: float, whole: StoredRun | None
) -> Iterator[Track]:
    """The charts of the first few ranks. One that a finding names comes first."""
    ranks = [each.rank for each in (report.failure, *report.findings) if each]
    named = next((each for each in ranks if each is not None), None)
    devices = iter(analysis.devices)
    by_rank = [[next(devices) for _ in rank] for rank in analysis.ranks.ranks]
    pairs = sorted(
        zip(analysis.ranks.ranks, analysis.steady.ranks, by_rank, strict=True),
        key=lambda pair: pair[0][0].process.info.rank != named,
    )[:MAX_TRACKS]
    for rank, steady, own in pairs:
        processes = RankLoops([rank], []).trainers
        info = processes[0].info
        title = f"Rank {info.rank} on {info.id.host}"
        steps = _steps(rank, steady, own, share / len(pairs))
        steps = steps and replace(steps, trainings=chart_marks(report.trainings))
        yield Track(title, steps, _charts(processes, whole, report))
    if not pairs and (charts := _charts(analysis.trainers, whole, report)):
        yield Track("", None, charts)


def _steps(
    rank: Rank, steady: Rank, devices: list[DeviceTimes | None], share: float
) -> StepsChart | None:
    counts = [len(each.loop.step_s) for each in rank]
    if not sum(counts):
        return None
    firsts = np.cumsum([0, *counts])
    paced = on_devices(RankLoops([rank], []), devices).loops
    phase_s = np.concatenate([each.loop.step_phase_ns for each in paced]) / np.float32(1e9)
    warming, slowed = np.zeros((2, len(phase_s)), bool)
    for first, each, rest in zip(firsts.tolist(), rank, steady, strict=False):
        warming[first : first + warmup_count(rest.loop)] = True
        slowed[first + np.searchsorted(each.loop.step_start_ns, rest.loop.left_out_ns[0])] = True

    @cache
    def parts_of(index: int) -> tuple[StepTimelines, Samples, list[NamedInterval]]:
        each = rank[index]
        calls = span_calls(each.process).get(each.thread_number, [])
        return StepTimelines(each), loop_samples(each, each.loop), calls

    def detail_of(step: int) -> StepDetail:
        index = int(np.searchsorted(firsts, step, "right")) - 1
        if device := devices[index]:
            return _on_device(device, step, step - firsts[index])
        timelines, samples, calls = parts_of(index)
        own_s: Floats = phase_s[step].astype(np.float64)
        phases, is_in_order = timelines.phases_of(step - firsts[index])
        start_ns, end_ns = (phases[0].start_ns, phases[-1].end_ns) if phases else (0, 0)
        in_step = samples.step == step - firsts[index]
        found = stacks.by_phase(samples, in_step, own_s, stacks.brief) if in_step.any() else None
        return StepDetail(
            index=step,
            total_s=float(own_s.sum()),
            in_order=is_in_order,
            phases=since(phases, start_ns),
            lanes=[since(lane, start_ns) for lane in lanes_of(calls, start_ns, end_ns)],
            samples=int(in_step.sum()),
            flame=flame_of(found, f"step {step:,}", _MAX_NODES_IN_A_STEP) if found else None,
        )

    return steps_view(phase_s, {"warm-up": warming, "window": slowed}, detail_of, share)


def _on_device(device: DeviceTimes, index: int, step: int) -> StepDetail:
    """A step's phases on the device, above what the host did meanwhile."""
    timeline, own_s = device.timeline, device.timeline.step_s[step]
    is_timed = bool(timeline.is_timed[step]) and timeline.knows_backlog
    slices = timeline.slices[timeline.slices.step == step]
    phases, lengths_s = (
        (slices.phase, slices.device_s) if is_timed else (np.arange(len(own_s)), own_s)
    )
    starts_s = np.cumsum(lengths_s) - lengths_s
    in_step, title = device.cover.samples.step == step, f"step {index:,} on the host"
    found = stacks.waiting(device.as_samples(device.waited_s).seconds(in_step))
    samples = device.host_samples()
    host_s = np.bincount(samples.phase[in_step], samples.weight_s[in_step], len(PHASES))
    found |= stacks.by_phase(samples, in_step, host_s.astype(np.float64), stacks.brief)
    return StepDetail(
        index=index,
        total_s=float(own_s.sum()),
        in_order=is_timed,
        phases=[
            (PHASES[phase], start_s, length_s)
            for phase, start_s, length_s in zip(
                *(x.tolist() for x in (phases, starts_s, lengths_s)), strict=True
            )
            if length_s > 0
        ],
        lanes=[],
        samples=int(in_step.sum()),
        flame=flame_of(found, title, _MAX_NODES_IN_A_STEP) if found else None,
    )


def _charts(
    processes: list[StoredProcess], whole: StoredRun | None, report: RunReport
) -> list[Chart]:
    """Resources over time, of the latest process, as an earlier attempt's totals don't go on."""
    if not processes:
        return []
    parts = [each for each in processes if each.file_name == processes[-1].file_name]
    start_ns = parts[0].info.started_ns
    # Memory is drawn once, over all stages.
    own = [x for x in whole.processes if x.file_name == parts[0].file_name] if whole else []
    by_step = [chart for each in own for chart in memory_charts(each, report)]
    return by_step + [
        Chart(x.title, x.unit, [round((ns - start_ns) / 1e9, 3) for ns in x.time_ns], x.lines)
        for x in usage_of([each for x in parts for each in x.resources])
        if len(x.time_ns) > 1 and x.title not in [each.title for each in by_step]
    ]


def _flames(analysis: RunAnalysis, report: RunReport, max_nodes: int) -> Iterator[FlameChoice]:
    def in_loop(data: LoopData, cut: Cut) -> Stacks:
        samples = data.samples
        found = stacks.by_phase(samples, np.ones(len(samples), bool), data.host_s, cut)
        return found | stacks.waiting(float((data.loop.phase_s - data.host_s).sum()))

    loops, ranks = analysis.training_loops, max(1, len(analysis.ranks.ranks))
    averaged = f" Averaged over {ranks:,} ranks." * (ranks > 1)
    main = "Inference loop" if is_inference(report) else "Training loop"
    choices: list[tuple[str, str, Sequence[Any], Callable[[Any, Cut], Stacks]]] = [
        (
            "Script" if is_stepless(report) else main,
            "Each phase's exact time, divided by its stack samples.",
            loops,
            in_loop,
        ),
        ("Set-up", "What ran between two trainings, added up.", analysis.setups, stacks.of_setup),
        (
            "Loader workers",
            "The sampled workers' time at work, added up.",
            loops,
            stacks.of_workers,
        ),
        (
            "Other threads",
            "Those that run your code, working or waiting.",
            loops,
            stacks.of_threads,
        ),
    ]
    for title, about, sources, stacks_of in choices:
        brief, whole = (
            stacks.added([stacks_of(each, cut) for each in sources], 1 / ranks)
            for cut in (stacks.brief, stacks.whole)
        )
        if any(name.kind != "phase" for path in whole for name in path):
            flames = (flame_of(each, title.lower(), max_nodes) for each in (brief, whole))
            yield FlameChoice(title, about + averaged, *flames)


def _heat(analysis: RunAnalysis) -> Heat | None:
    if not (grid := analysis.comparison and analysis.comparison.grid):
        return None
    ranks, hosts = [x.rank for x in grid.summaries], [x.host for x in grid.summaries]
    return heat_of(ranks, hosts, grid.numbers, grid.work_s, grid.wait_s)
