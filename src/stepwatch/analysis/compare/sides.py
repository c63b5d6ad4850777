"""Reduces a run or some traces to one side of a comparison. Times are seconds a step."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from stepwatch.analysis.naming import local_name
from stepwatch.analysis.reports.run_analysis import RunAnalysis
from stepwatch.analysis.reports.settings import settings_of
from stepwatch.analysis.run.functions import MIN_RANKED_SAMPLES, holder
from stepwatch.analysis.run.loop import Floats, Loop, Mask
from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.run.steps import warmup_count
from stepwatch.analysis.schema.parts import WAITING
from stepwatch.analysis.schema.run import RunReport, is_on_device
from stepwatch.analysis.schema.trace import TraceReport, TraceSummary, name_of_self_time
from stepwatch.analysis.trace.notes import LEFT_OUT
from stepwatch.analysis.trace.phases import whole_steps
from stepwatch.analysis.trace.table_rows import main_operator_key
from stepwatch.analysis.trace.totals import total_of
from stepwatch.store.rows import DATA, OTHER, PHASES, SYNC, VALIDATION
from stepwatch.system.units import count

Key = tuple[str, str | None]  # a name, and its file's. Folders and lines differ between checkouts
Costs = dict[Key, float]
_SAMPLES_TO_JUDGE_BY = 100  # with fewer, functions' times are too rough to decide a verdict
_NEARLY_AS_LONG = 0.75  # of the longest rank's steps. A rank with fewer would cut the others short


@dataclass
class MeasuredSide:
    """The step times, tables and settings of one side of a comparison."""

    kind: Literal["runs", "traces"]
    path: str
    ranks: int
    step_s: Floats
    tables: dict[str, Costs]  # a table that was not measured is empty
    settings: dict[str, str]
    parts: Costs = field(default_factory=dict)  # each phase, by function where samples allow
    paced_by: str = "phases"  # the table that adds up to a step
    work_s: Floats | None = None  # each step without its waits for batches and other ranks
    validation_s: float | None = None  # a batch
    notes: list[str] = field(default_factory=list)


def of_run(analysis: RunAnalysis, report: RunReport, path: str) -> MeasuredSide:
    """A run as a side, without warm-up, validation and the steps that windows slowed."""
    loops = [each for each in analysis.training_loops if each.has_steps]

    def by_step(seconds: Callable[[Loop], Floats]) -> list[Floats]:
        return [
            np.concatenate([seconds(x.loop)[warmup_count(x.loop) :] for x in rank])
            for rank in analysis.paced.ranks
        ]

    by_rank = by_step(lambda loop: loop.step_s)
    phase_s = [_host_s(each) for each in loops]
    devices = [each.device for each in loops if each.device] * is_on_device(report)
    steps = sum(map(len, by_rank)) or 1
    cells = [
        (phase, key, seconds / steps)
        for data, own in zip(loops, phase_s, strict=True)
        for phase, key, seconds in _functions(data, own)
    ]
    window_steps = sum(each.steps for each in report.windows.kept)
    tables = {
        "phases": _by_phase(phase_s, steps)
        | _summed(((WAITING, None), x.waited_s.sum() / steps) for x in devices),
        "device_phases": _by_phase([_phase_s(each.paced_loop()) for each in devices], steps),
        "functions": _summed((key, seconds) for _, key, seconds in cells),
        "worker_functions": _summed(
            (key, seconds / len(loops)) for x in loops for key, seconds in _in_workers(x)
        ),
        **_of_operators(report, window_steps),
    }
    parts = _summed(((PHASES[phase], " ".join(map(str, key))), x) for phase, key, x in cells)
    if devices or sum(len(each.samples) for each in loops) < _SAMPLES_TO_JUDGE_BY:
        parts = {}
    batches, validation = report.steps.validation_batches, report.phases["validation"]
    return MeasuredSide(
        kind="runs",
        path=path,
        ranks=report.ranks,
        step_s=_mean_over_ranks(by_rank),
        work_s=_mean_over_ranks(by_step(_work_s)),
        tables=tables,
        settings=settings_of(analysis, report),
        parts=parts,
        paced_by="device_phases" if devices else "phases",
        validation_s=(validation.device_s or validation.total_s) / batches if batches else None,
        notes=[f"{path} is not complete: it is {report.status}."] * (report.status != "complete"),
    )


def of_traces(report: TraceReport, path: str) -> MeasuredSide:
    """Some traces as a side. One with no marked steps counts as a single step."""
    total = total_of(report.traces)
    is_stepless = not total.steps
    whole = [whole_steps(each.step_phases) for each in report.traces]
    steps = len(report.traces) if is_stepless else sum(map(len, whole))
    by_rank: dict[int | None, list[float]] = {}
    for each, own in zip(report.traces, whole, strict=True):
        times = [x.cost_s for x in own]
        by_rank.setdefault(each.rank, []).extend([each.loop_s] if is_stepless else times)
    step_s = _mean_over_ranks([np.array(times) for times in by_rank.values()])
    devices = sorted({x.name for each in report.traces for x in each.devices if x.name})
    return MeasuredSide(
        kind="traces",
        path=path,
        ranks=len(by_rank),
        step_s=step_s,
        tables={
            "phases": _summed(
                ((name, None), x.total_s / steps) for name, x in total.phases.items()
            ),
            "device_phases": _summed(
                ((name, None), x.device_s / steps)
                for name, x in total.phases.items()
                if x.device_s and name != "validation"
            ),
            **_of_operators(total, steps),
        },
        settings={"ranks": count(len(by_rank)), "device": ", ".join(devices) or "none"},
        notes=[f"{path} marks no steps, so each trace counts as one."] * is_stepless
        + [note for note in report.notes if note.startswith(LEFT_OUT)],
    )


def _mean_over_ranks(series: list[Floats]) -> Floats:
    """Each step's mean over the ranks that go about as far as the longest."""
    longest = max(map(len, series), default=0)
    whole = [each for each in series if len(each) >= _NEARLY_AS_LONG * longest > 0]
    shared = min(map(len, whole), default=0)
    return np.mean([each[:shared] for each in whole], axis=0) if whole else np.zeros(0)


def _summed(costs: Iterable[tuple[Key, float]]) -> Costs:
    total = Counter[Key]()
    for key, seconds in costs:
        total.update({key: float(seconds)})
    return dict(+total)


def _work_s(loop: Loop) -> Floats:
    waits_s: Floats = loop.step_phase_ns[:, [DATA, SYNC]].sum(axis=1, dtype=np.float64) / 1e9
    return loop.step_s - waits_s


def _by_phase(loops_s: list[Floats], steps: int) -> Costs:
    pairs = (pair for phase_s in loops_s for pair in zip(PHASES, phase_s, strict=True))
    return _summed(((name, None), seconds / steps) for name, seconds in pairs)


def _host_s(data: LoopData) -> Floats:
    waited_s = data.loop.phase_s - data.host_s
    waited_s[OTHER] -= data.device.timeline.tail_s if data.device else 0  # in no step
    return np.maximum(0, _phase_s(data.loop) - waited_s)


def _phase_s(loop: Loop) -> Floats:
    phase_s: Floats = loop.step_phase_ns[warmup_count(loop) :].sum(axis=0, dtype=np.float64) / 1e9
    phase_s[VALIDATION] = 0
    return phase_s


def _functions(data: LoopData, phase_s: Floats) -> Iterator[tuple[int, Key, float]]:
    """Each phase's time, divided among its functions.

    Waiting for other ranks is left out, or a straggler's cause would hide behind it.
    """
    samples = data.samples
    is_steady = samples.step >= warmup_count(data.loop)
    for phase in np.flatnonzero(phase_s).tolist() if is_steady.sum() >= MIN_RANKED_SAMPLES else ():
        if phase != SYNC:
            mask = is_steady & (samples.phase == phase)
            yield from ((phase, *each) for each in _divided(samples, mask, phase_s[phase]))


def _in_workers(data: LoopData) -> Iterator[tuple[Key, float]]:
    workers = data.workers
    if workers.batch_s and workers.fetching.any():
        yield from _divided(workers.samples, workers.fetching, workers.batch_s)


def _divided(samples: Samples, mask: Mask, total_s: float) -> Iterator[tuple[Key, float]]:
    for frame, seconds in samples.seconds_by(holder, mask).items():
        key = local_name(frame.function), os.path.basename(frame.function.file)
        yield key, seconds * total_s / samples.seconds(mask)


def _of_operators(source: RunReport | TraceSummary, steps: int) -> dict[str, Costs]:
    """The tables of operators and kernels. The host's waits would only repeat the kernels."""
    if not steps:
        return {}
    key = main_operator_key(source.operators)
    return {
        "operators": _summed(
            ((name_of_self_time(x), None), (getattr(x, key) or 0) / steps)
            for x in source.operators
            if x.category != "runtime"
        ),
        "kernels": _summed(((x.short_name, None), x.total_s / steps) for x in source.kernels),
    }
