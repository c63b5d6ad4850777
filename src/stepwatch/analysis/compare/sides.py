"""A run or some traces, reduced to what is compared. Times are seconds a step."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from stepwatch.analysis.naming import local_name
from stepwatch.analysis.reports.run_analysis import RunAnalysis
from stepwatch.analysis.reports.settings import settings_of
from stepwatch.analysis.run.functions import holder
from stepwatch.analysis.run.loop import Floats, Loop, Mask
from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.run.steps import warmup_count
from stepwatch.analysis.schema.parts import WAITING, Phase
from stepwatch.analysis.schema.run import RunReport, is_on_device
from stepwatch.analysis.schema.trace import TraceReport, TraceSummary, name_of_self_time
from stepwatch.analysis.trace.phases import whole_steps
from stepwatch.analysis.trace.totals import total_of
from stepwatch.store.rows import DATA, OTHER, PHASES, SYNC, VALIDATION
from stepwatch.system.units import count

Key = tuple[str, str | None]  # a name, and its file's. Folders and lines differ between checkouts
Costs = dict[Key, float]

_MIN_SAMPLES, _SAMPLES_TO_JUDGE_BY = 20, 100


@dataclass
class MeasuredSide:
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


def of_run(study: RunAnalysis, report: RunReport, path: str) -> MeasuredSide:
    """Without warm-up, validation and the steps that windows slowed."""
    subjects = [each for each in study.subjects if each.has_steps]

    def by_step(seconds: Callable[[Loop], Floats]) -> list[Floats]:
        return [
            np.concatenate([seconds(x.loop)[warmup_count(x.loop) :] for x in rank])
            for rank in study.paced.ranks
        ]

    by_rank = by_step(lambda loop: loop.step_s)
    phase_s = [_host_s(each) for each in subjects]
    devices = [each.device for each in subjects if each.device] * is_on_device(report)
    steps = sum(map(len, by_rank)) or 1
    cells = [
        (phase, key, seconds / steps)
        for subject, own in zip(subjects, phase_s, strict=True)
        for phase, key, seconds in _functions(subject, own)
    ]
    window_steps = sum(each.steps for each in report.windows.kept)
    tables = {
        "phases": _by_phase(phase_s, steps)
        | _summed(((WAITING, None), x.waited_s.sum() / steps) for x in devices),
        "device_phases": _by_phase([_phase_s(each.paced_loop()) for each in devices], steps),
        "functions": _summed((key, seconds) for _, key, seconds in cells),
        "worker_functions": _summed(
            (key, seconds / len(subjects)) for x in subjects for key, seconds in _in_workers(x)
        ),
        **_of_operators(report, window_steps),
    }
    parts = _summed(((PHASES[phase], " ".join(map(str, key))), x) for phase, key, x in cells)
    if devices or sum(len(each.samples) for each in subjects) < _SAMPLES_TO_JUDGE_BY:
        parts = {}
    batches, validation = report.steps.validation_batches, report.phases["validation"]
    return MeasuredSide(
        kind="runs",
        path=path,
        ranks=report.ranks,
        step_s=_mean_over_ranks(by_rank),
        work_s=_mean_over_ranks(by_step(_work_s)),
        tables=tables,
        settings=settings_of(study, report),
        parts=parts,
        paced_by="device_phases" if devices else "phases",
        validation_s=(validation.device_s or validation.total_s) / batches if batches else None,
        notes=[f"{path} is not complete: it is {report.status}."] * (report.status != "complete"),
    )


def of_traces(report: TraceReport, path: str) -> MeasuredSide:
    """A trace with no marked steps counts as one."""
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
            "device_phases": _on_device(total.phases, steps),
            **_of_operators(total, steps),
        },
        settings={"ranks": count(len(by_rank)), "device": ", ".join(devices) or "none"},
        notes=[f"{path} marks no steps, so each trace counts as one."] * is_stepless
        + [note for note in report.notes if note.startswith("Left out:")],
    )


def _mean_over_ranks(series: list[Floats]) -> Floats:
    """Of those that go about as far as the longest."""
    longest = max(map(len, series), default=0)
    whole = [each for each in series if len(each) >= 0.75 * longest > 0]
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


def _host_s(subject: LoopData) -> Floats:
    waited_s = subject.loop.phase_s - subject.host_s
    waited_s[OTHER] -= subject.device.timeline.tail_s if subject.device else 0  # in no step
    return np.maximum(0, _phase_s(subject.loop) - waited_s)


def _phase_s(loop: Loop) -> Floats:
    phase_s: Floats = loop.step_phase_ns[warmup_count(loop) :].sum(axis=0, dtype=np.float64) / 1e9
    phase_s[VALIDATION] = 0
    return phase_s


def _on_device(phases: dict[str, Phase], steps: float) -> Costs:
    kept = {name: x.device_s for name, x in phases.items() if x.device_s and name != "validation"}
    return _summed(((name, None), seconds / steps) for name, seconds in kept.items() if steps)


def _functions(subject: LoopData, phase_s: Floats) -> Iterator[tuple[int, Key, float]]:
    """Waiting for other ranks is left out, or a straggler's cause would hide behind it."""
    samples = subject.samples
    is_steady = samples.step >= warmup_count(subject.loop)
    for phase in np.flatnonzero(phase_s).tolist() if is_steady.sum() >= _MIN_SAMPLES else ():
        if phase != SYNC:
            mask = is_steady & (samples.phase == phase)
            yield from ((phase, *each) for each in _divided(samples, mask, phase_s[phase]))


def _in_workers(subject: LoopData) -> Iterator[tuple[Key, float]]:
    workers = subject.workers
    if workers.batch_s and workers.fetching.any():
        yield from _divided(workers.samples, workers.fetching, workers.batch_s)


def _divided(samples: Samples, mask: Mask, total_s: float) -> Iterator[tuple[Key, float]]:
    for frame, seconds in samples.seconds_by(holder, mask).items():
        key = local_name(frame.function), os.path.basename(frame.function.file)
        yield key, seconds * total_s / samples.seconds(mask)


def _of_operators(source: RunReport | TraceSummary, steps: int) -> dict[str, Costs]:
    """The host's waits for the device would only repeat the kernels."""
    if not steps:
        return {}
    on_device = any(each.self_device_s for each in source.operators)
    return {
        "operators": _summed(
            (
                (name_of_self_time(x), None),
                ((x.self_device_s or 0) if on_device else x.self_s) / steps,
            )
            for x in source.operators
            if x.category != "runtime"
        ),
        "kernels": _summed(((x.short_name, None), x.total_s / steps) for x in source.kernels),
    }
