"""The few figures under a page's verdict."""

from collections.abc import Iterator

from stepwatch._units import count, counted, duration, figure, flop_count, size
from stepwatch.analysis.run_report import RunReport
from stepwatch.analysis.traces.report import TraceSummary
from stepwatch.render.wording import peak_place

Figure = tuple[str, str, str]  # title, value and remark


def of_run(report: RunReport) -> Iterator[Figure]:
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


def of_traces(total: TraceSummary, traces: int) -> Iterator[Figure]:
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
