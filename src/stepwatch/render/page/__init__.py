"""A report as one HTML file, which needs no network."""

import os
from collections.abc import Iterator
from typing import Any

from stepwatch.analysis.findings import memory_growth, out_of_memory
from stepwatch.analysis.reports.settings import is_inference, is_stepless
from stepwatch.analysis.schema.parts import Environment, Generation
from stepwatch.analysis.schema.run import RunReport, shown_stages
from stepwatch.analysis.schema.trace import TraceReport, TraceSummary
from stepwatch.analysis.views.view import View
from stepwatch.render.memory import failure_place
from stepwatch.render.page import tables
from stepwatch.render.page.document import Figure, Part, document
from stepwatch.render.page.source import source_at
from stepwatch.render.phases import table_of
from stepwatch.render.wording import (
    bound_in_words,
    command_of,
    environment_extent,
    environment_rate,
    generation_extent,
    generation_rate,
    peak_place,
    status_of,
    subject_of,
)
from stepwatch.system.units import count, counted, duration, figure, flop_count, size


def run_page(report: RunReport, views: dict[str, View]) -> str:
    def part(each: RunReport) -> Part:
        where = each.failure and each.failure.where
        source = source_at(where, each.run.started_at) if where else None
        return Part(
            title=status_of(each),
            verdict=each.verdict,
            findings=_with_sources(each, each.run.started_at),
            figures=list(_run_figures(each)),
            phases=table_of(each.phases),
            tables=list(tables.of_run(each)),
            trainings=tables.of_trainings(each.trainings),
            device=each.device,
            notes=each.notes,
            view=views.get(each.stage or "", View()),
            bound=bound_in_words(each),
            failure=(each.failure, failure_place(each), source) if each.failure else None,
            is_about_memory=any(
                x.kind in (memory_growth.KIND.name, out_of_memory.KIND.name) for x in each.findings
            ),
        )

    title = command_of(report) or os.path.basename(report.run.path)
    return document(title, report.status, [part(each) for each in shown_stages(report)])


def trace_page(report: TraceReport, total: TraceSummary, view: View | None) -> str:
    """The page on some traces. `total` is their sum."""
    summed = ["Phases and tables are sums over all traces."] * (len(report.traces) > 1)
    part = Part(
        title="torch.profiler trace" + "s" * len(summed),
        verdict=report.verdict,
        findings=_with_sources(report, None),
        figures=list(_trace_figures(total, len(report.traces))),
        phases=table_of(total.phases),
        tables=list(tables.of_traces(report, total)),
        device=total.device,
        notes=summed + report.notes,
        view=view or View(),
    )
    return document(subject_of(report), "trace", [part])


def _with_sources(report: RunReport | TraceReport, started_at: float | None) -> list[Any]:
    return [(each, each.where and source_at(each.where, started_at)) for each in report.findings]


def _run_figures(report: RunReport) -> Iterator[Figure]:
    steps, windows = report.steps, report.windows
    if report.device_busy_share is not None:
        yield "GPU busy", f"{report.device_busy_share:.0%}", "of the loop"
    are_requests = report.steps.are_requests
    if steps.median_s is not None and steps.p95_s is not None:
        tail = f"p95 {duration(steps.p95_s)}"
        if is_inference(report) and steps.p99_s is not None:
            tail += f", p99 {duration(steps.p99_s)}"
        yield "Latency, p50" if are_requests else "Median step", duration(steps.median_s), tail
    if steps.count:
        updates = counted(steps.updates, "update") * bool(steps.updates)
        title = "Requests" if are_requests else "Steps"
        yield title + " a rank" * (report.ranks > 1), count(steps.count), updates
    if len(report.trainings) > 1:
        yield "Trainings", count(len(report.trainings)), "one after another"
    if report.loop_s:
        title = "Wall time" if is_stepless(report) else "Loop"
        yield title, duration(report.loop_s), f"after {duration(report.startup_s)} of start-up"
    for title, rate in (("Samples/s", steps.samples_per_s), ("Tokens/s", steps.tokens_per_s)):
        if rate:
            yield title, figure(rate), "a rank" * (report.ranks > 1)
    yield from _environment_figures(report.environment) if report.environment else ()
    yield from _generation_figures(report.generation) if report.generation else ()
    if model := report.model:
        frozen = model.trainable_parameters != model.parameters
        yield (
            "Parameters",
            count(model.parameters),
            f"{count(model.trainable_parameters)} trainable" * frozen,
        )
    rates = model if model and model.flops_per_s else windows
    if rates.flops_per_s:
        used = "" if rates.utilization is None else f"{rates.utilization:.1%} of the peak"
        yield "FLOP/s", flop_count(rates.flops_per_s), used
    if used_up := report.resources:
        on_device = used_up.device_memory_bytes
        remark = f"{size(on_device)} on the device" if on_device else ""
        yield "Peak memory", size(used_up.total_memory_bytes or used_up.memory_bytes), remark


def _environment_figures(environment: Environment) -> Iterator[Figure]:
    if rate := environment_rate(environment):
        yield "Environment steps/s", rate, ", ".join(environment_extent(environment))
    if environment.fill_s:
        yield "Lead-in", duration(environment.fill_s), "until the first update"


def _generation_figures(generation: Generation) -> Iterator[Figure]:
    extent = ", ".join(generation_extent(generation))
    yield "Tokens/s, generating", generation_rate(generation) or "unknown", extent
    if generation.prefill_s is not None and generation.decode_s is not None:
        prefill = f"against {duration(generation.prefill_s)} of prefill"
        yield "Decode", duration(generation.decode_s), prefill
    if generation.waiting_s:
        yield "Waiting", duration(generation.waiting_s), "by finished sequences, for the longest"


def _trace_figures(total: TraceSummary, traces: int) -> Iterator[Figure]:
    if total.median_step_s is not None:
        steps = counted(total.steps / traces, "step") + " a trace" * (traces > 1)
        yield "Median step", duration(total.median_step_s), steps
    title = "Recorded" + f", in {traces:,} traces" * (traces > 1)
    yield title, duration(total.loop_s), counted(total.events, "event")
    if (device := total.device) and device.span_s:
        about = ", ".join(filter(None, [device.name, "from first kernel to last"]))
        yield "Device busy", f"{device.busy_s / device.span_s:.0%}", about
    if total.flops:
        yield "FLOPs", flop_count(total.flops), ""
    for memory in total.memory[:1]:
        yield "Peak memory", size(memory.peak_bytes), f"on {peak_place(memory)}"
