"""A report as one HTML file, which needs no network."""

import os
from collections.abc import Iterator
from typing import Any

from stepwatch.analysis.schema.run import RunReport, shown_stages
from stepwatch.analysis.schema.trace import TraceReport, TraceSummary
from stepwatch.analysis.views.view import View
from stepwatch.render.page import tables
from stepwatch.render.page.document import Figure, Part, document
from stepwatch.render.page.source import source_at
from stepwatch.render.phases import table_of
from stepwatch.render.wording import bound_in_words, command_of, peak_place, status_of, subject_of
from stepwatch.system.units import count, counted, duration, figure, flop_count, size


def run_page(report: RunReport, views: dict[str, View]) -> str:
    def part(each: RunReport) -> Part:
        return Part(
            title=status_of(each),
            verdict=each.verdict,
            findings=_with_sources(each, each.run.started_at),
            figures=list(_run_figures(each)),
            phases=table_of(each.phases),
            tables=list(tables.of_run(each)),
            device=each.device,
            notes=each.notes,
            view=views.get(each.stage or "", View()),
            bound=bound_in_words(each),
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
    if steps.median_s is not None and steps.p95_s is not None:
        yield "Median step", duration(steps.median_s), f"p95 {duration(steps.p95_s)}"
    if steps.count:
        updates = counted(steps.updates, "update") * bool(steps.updates)
        yield "Steps" + " a rank" * (report.ranks > 1), count(steps.count), updates
    if report.loop_s:
        yield "Loop", duration(report.loop_s), f"after {duration(report.startup_s)} of start-up"
    for title, rate in (("Samples/s", steps.samples_per_s), ("Tokens/s", steps.tokens_per_s)):
        if rate:
            yield title, figure(rate), "a rank" * (report.ranks > 1)
    if windows.flops_per_s:
        used = "" if windows.utilization is None else f"{windows.utilization:.1%} of the peak"
        yield "FLOP/s", flop_count(windows.flops_per_s), used
    if used_up := report.resources:
        on_device = used_up.device_memory_bytes
        remark = f"{size(on_device)} on the device" if on_device else ""
        yield "Peak memory", size(used_up.memory_bytes), remark


def _trace_figures(total: TraceSummary, traces: int) -> Iterator[Figure]:
    if total.median_step_s is not None:
        steps = counted(total.steps / traces, "step") + " a trace" * (traces > 1)
        yield "Median step", duration(total.median_step_s), steps
    title = "Recorded" + f", in {traces:,} traces" * (traces > 1)
    yield title, duration(total.loop_s), counted(total.events, "event")
    if (device := total.device) and device.span_s:
        yield "Device busy", f"{device.busy_s / device.span_s:.0%}", device.name or ""
    if total.flops:
        yield "FLOPs", flop_count(total.flops), ""
    for memory in total.memory[:1]:
        yield "Peak memory", size(memory.peak_bytes), f"on {peak_place(memory)}"
