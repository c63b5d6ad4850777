"""Reduces one trace to what the report needs of it."""

import statistics
from typing import Any, NamedTuple

from stepwatch.analysis.report import Finding
from stepwatch.analysis.traces.collectives import Series, collectives_of
from stepwatch.analysis.traces.device import copy_table, device_figures, kernel_table
from stepwatch.analysis.traces.findings import find_all
from stepwatch.analysis.traces.findings.costs import Costs
from stepwatch.analysis.traces.memory import memory_peaks
from stepwatch.analysis.traces.modules import module_table
from stepwatch.analysis.traces.notes import coverage_notes, damage_notes
from stepwatch.analysis.traces.operators import operator_table
from stepwatch.analysis.traces.phases import phase_figures, whole_steps
from stepwatch.analysis.traces.report import TraceSummary
from stepwatch.analysis.traces.subject import Subject


class Reduced(NamedTuple):
    summary: TraceSummary
    findings: list[Finding]
    notes: list[str]
    world_size: int | None
    collectives: dict[Series, Any]  # of Calls, which are stored apart
    wall_s: float  # that savings are shares of
    communication_s: float  # that training had to wait through
    python_s: float  # outside any operator
    not_judged: str | None  # why no finding could be made


def reduce_trace(subject: Subject, by: str = "name") -> Reduced:
    columns = subject.columns
    phases, steps = phase_figures(subject)
    device, devices = device_figures(subject)
    summary = TraceSummary(
        file=columns.file,
        rank=columns.rank,
        events=columns.events,
        steps=len(steps),
        loop_s=subject.timeline.loop.seconds,
        median_step_s=statistics.median(each.total_s for each in whole_steps(steps))
        if steps
        else None,
        phases=phases,
        step_phases=steps,
        flops=subject.flops.total if subject.flops else None,
        operators=operator_table(subject, by),
        modules=module_table(subject),
        kernels=kernel_table(subject),
        copies=copy_table(subject),
        device=device,
        devices=devices,
        memory=memory_peaks(subject),
    )
    costs = Costs(subject, summary)
    findings = find_all(costs)
    return Reduced(
        summary,
        findings,
        [*damage_notes(columns.damage), *coverage_notes(subject, by), *costs.notes],
        columns.world_size,
        collectives_of(subject),
        costs.wall_s,
        costs.communication_s,
        subject.timeline.outside_operators().seconds,
        costs.not_judged,
    )
