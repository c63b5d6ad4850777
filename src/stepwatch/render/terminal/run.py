"""A run's report in 80 columns. Colour adds emphasis and carries no meaning."""

import os
from collections.abc import Iterator
from itertools import chain
from typing import TextIO

from rich.text import Text

from stepwatch.analysis.reports.settings import is_inference, is_stepless
from stepwatch.analysis.schema.parts import Environment, Generation
from stepwatch.analysis.schema.run import (
    Outlier,
    Quantiles,
    RunReport,
    SlowerPart,
    Windows,
    is_on_device,
    shown_stages,
)
from stepwatch.render.columns import padded
from stepwatch.render.phases import table_of
from stepwatch.render.terminal.hottest import hottest_lines
from stepwatch.render.terminal.layout import LABEL_WIDTH, ROWS, WIDTH, Layout, page
from stepwatch.render.terminal.memory import failure_lines, memory_lines
from stepwatch.render.terminal.tables import (
    bound,
    kernel_table,
    module_table,
    operator_table,
    phase_lines,
    roofline_table,
    verdict,
)
from stepwatch.render.terminal.trainings import training_table
from stepwatch.render.wording import (
    command_of,
    environment_extent,
    environment_rate,
    flops_in_words,
    generation_extent,
    generation_rate,
    latency_in_words,
    model_in_words,
    status_of,
)
from stepwatch.store.folder import PAGE_NAME
from stepwatch.store.records import SANITY_CHECK
from stepwatch.system.locations import is_url
from stepwatch.system.units import count, counted, duration, figure, percent, size

_STATUS_STYLES = {"complete": "green", "running": "cyan", "interrupted": "yellow"}
_SHOWN_OUTLIERS = 5  # ranks, and operators or modules that grew, which keeps those sections short
_TIME_WIDTH = 10  # columns for each of a span's times, which hold any duration and a gap
_SHOWN_MODULES, _WORTH_SHOWING = 3, 0.03  # of a step. The page and the JSON have the rest
_SHOWN_PROFILES = 3  # files that are named, which fit a line or two


def run_text(
    report: RunReport,
    for_stream: TextIO | None = None,
    sort_by: str | None = None,
    rows: int = ROWS,
    has_page: bool = False,
) -> str:
    def sections(layout: Layout) -> Iterator[Iterator[Text]]:
        for each in shown_stages(report):
            yield from _sections(each, layout, sort_by, rows)
        yield _files(report, layout, has_page)

    return page(sections, for_stream)


def heading(report: RunReport, layout: Layout) -> Iterator[Text]:
    status = layout.safe(status_of(report))
    yield Text.assemble(
        ("stepwatch".ljust(LABEL_WIDTH + 1), "bold"),
        padded(layout.safe(command_of(report)), WIDTH - LABEL_WIDTH - 3 - len(status)) + "  ",
        (status, _STATUS_STYLES.get(report.status, "red")),
    )


def labels_of(report: RunReport) -> tuple[str, str]:
    """Those of the lines that count the steps and time them."""
    return ("Requests", "Latency") if report.steps.are_requests else ("Steps", "Step time")


def typical_times(report: RunReport) -> str:
    steps = report.steps
    if steps.median_s is None or steps.p95_s is None:
        return ""
    if is_inference(report):
        return latency_in_words(steps)
    return f"median {duration(steps.median_s)}, p95 {duration(steps.p95_s)}"


def rank_table(title: str, ranks: list[Outlier], layout: Layout) -> Iterator[Text]:
    cells = [[f"{x.rank} on {x.host}", duration(x.work_s), duration(x.sync_s)] for x in ranks]
    return layout.table([title, "Work", "Waiting"], cells)


def _sections(
    report: RunReport, layout: Layout, sort_by: str | None, rows: int
) -> list[Iterator[Text]]:
    return [
        heading(report, layout),
        failure_lines(report, layout),
        chain(bound(report, layout), verdict(report.verdict, report.findings, layout)),
        _steps(report, layout),
        chain(_environment(report.environment, layout), _generation(report.generation, layout)),
        training_table(report.trainings, layout, rows),
        phase_lines(table_of(report.phases), layout),
        _rank_spread(report, layout),
        hottest_lines(report, layout),
        _model(report, layout),
        _spans(report, layout),
        *_window_sections(report, layout, sort_by, rows),
        chain(_resources(report, layout), memory_lines(report, layout)),
        layout.notes(report.notes),
    ]


def _steps(report: RunReport, layout: Layout) -> Iterator[Text]:
    steps = report.steps
    counting, timing = labels_of(report)
    noun = "request" if report.steps.are_requests else "step"
    if steps.count:
        parts = [counted(steps.count, noun)]
        if len(report.trainings) > 1:
            parts[0] += f" in {len(report.trainings):,} trainings"
        if steps.updates or not (report.stage or is_inference(report)):
            parts.append(counted(steps.updates, "update"))
        if steps.validation_batches:
            parts.append(counted(steps.validation_batches, "validation batch", "es"))
        per_rank = " per rank" if report.ranks > 1 else ""
        yield from layout.labelled(counting, ", ".join(parts) + per_rank)
    if typical := typical_times(report):
        if steps.samples_per_s:
            typical += f"; {figure(steps.samples_per_s)} samples/s"
        if steps.tokens_per_s:
            typical += f"; {figure(steps.tokens_per_s)} tokens/s"
        yield from layout.labelled(timing, typical)
    if steps.warmup_count:
        warmup = f"{counted(steps.warmup_count, noun)} in {duration(steps.warmup_s)}"
        yield from layout.labelled("Warm-up", f"{warmup}, left out of {timing.lower()}")
    if steps.window_count:
        slowed = counted(steps.window_count, noun)
        slowed += f", left out of {timing.lower()} and findings but not of phases"
        yield from layout.labelled("In windows", slowed)
    if report.loop_s:
        times = f"{duration(report.loop_s)}, after {duration(report.startup_s)} of start-up"
        yield from layout.labelled("Wall time" if is_stepless(report) else "Loop", times)
    for check in (each for each in report.other_stages if each.stage == SANITY_CHECK):
        batches = f"{counted(check.steps.count, 'batch', 'es')} in {duration(check.loop_s)}"
        yield from layout.labelled("Sanity", f"{batches}, as part of start-up")


def _environment(environment: Environment | None, layout: Layout) -> Iterator[Text]:
    if not environment:
        return
    if rate := environment_rate(environment):
        text = f"{rate} steps/s; {', '.join(environment_extent(environment))}"
        yield from layout.labelled("Environment", text)
    if environment.fill_s:
        text = f"{duration(environment.fill_s)} of the loop, until the first update"
        yield from layout.labelled("Lead-in", text)


def _generation(generation: Generation | None, layout: Layout) -> Iterator[Text]:
    if not generation:
        return
    if rate := generation_rate(generation):
        yield from layout.labelled("Generation", f"{rate} tokens/s while generating")
    yield from layout.labelled(
        "" if rate else "Generation", ", ".join(generation_extent(generation))
    )
    if generation.prefill_s is not None and generation.decode_s is not None:
        text = f"prefill {duration(generation.prefill_s)}, decode {duration(generation.decode_s)}"
        if generation.waiting_s:
            text += f"; finished sequences wait {duration(generation.waiting_s)}"
        yield from layout.labelled("", text)


def _model(report: RunReport, layout: Layout) -> Iterator[Text]:
    if not (model := report.model):
        return
    yield from layout.labelled("Model", "; ".join(filter(None, model_in_words(model))))
    shown = [x for x in model.modules[:_SHOWN_MODULES] if x.share >= _WORTH_SHOWING]
    if not report.modules:  # a window's are measured, and have a table of their own
        title = "Modules, estimated from shapes" if model.shares_are_estimates else "Modules"
        cells = [[each.path, each.type, percent(each.share)] for each in shown]
        yield from layout.table([title, "Type", "Of a step"], cells, left=2)


def _rank_spread(report: RunReport, layout: Layout) -> Iterator[Text]:
    if not (spread := report.rank_spread):
        return

    def row(label: str, of: Quantiles) -> list[str]:
        return [label, *map(duration, (of.min, of.median, of.p95, of.max))]

    titles = ["A step, across ranks", "Least", "Median", "p95", "Most"]
    yield from layout.table(titles, [row("work", spread.work_s), row("waiting", spread.sync_s)])
    yield from rank_table("Ranks with the most work", spread.outliers[:_SHOWN_OUTLIERS], layout)
    yield from layout.more(len(spread.outliers) - _SHOWN_OUTLIERS)


def _spans(report: RunReport, layout: Layout) -> Iterator[Text]:
    spans = report.spans
    if not spans:
        return
    titles = {"Total": "total_s", "Self": "self_s", "Median": "median_s", "Max": "max_s"}
    if is_on_device(report):  # the other figures hold its waiting too
        spans, titles = sorted(spans, key=lambda x: -x.host_s), {"Host": "host_s"}
    elif report.stage:  # a trainer's nest deeply, and have long names
        spans, titles = sorted(spans, key=lambda x: -x.self_s), dict(list(titles.items())[:2])
    shown = spans[:ROWS]
    calls_width = max(len("  Calls"), *(len(count(span.calls)) + 2 for span in shown))
    name_width = WIDTH - calls_width - len(titles) * _TIME_WIDTH
    columns = "".join(f"{title:>{_TIME_WIDTH}}" for title in titles)
    yield Text(f"{'Span':<{name_width}}{'Calls':>{calls_width}}{columns}", "bold")
    for span in shown:
        yield Text(
            padded(layout.safe(span.name), name_width)
            + f"{count(span.calls):>{calls_width}}"
            + "".join(f"{duration(getattr(span, key)):>{_TIME_WIDTH}}" for key in titles.values())
        )
    yield from layout.more(len(spans) - len(shown))


def _window_sections(
    report: RunReport, layout: Layout, sort_by: str | None, rows: int
) -> list[Iterator[Text]]:
    if not report.windows.requested:
        return []
    return [
        _windows(report.windows, layout),
        _slowdown(report.windows, layout),
        operator_table(report.operators, layout, sort_by, rows),
        module_table(report.modules, layout, rows),
        kernel_table(report.kernels, layout, rows),
        roofline_table(report.roofline, layout, rows),
    ]


def _windows(windows: Windows, layout: Layout) -> Iterator[Text]:
    text = f"{windows.captured:,} captured of {windows.requested:,} requested"
    if windows.kept:
        which = "The tables below add up "
        if len(windows.kept) < windows.captured:
            which += f"the {len(windows.kept):,} that are kept, with "
        steps = sum(each.steps for each in windows.kept)
        text += f", which stalled training for {duration(windows.stall_s)}. "
        text += which + (f"{counted(steps, 'step')}." if steps else "all that was recorded.")
    yield from layout.labelled("Windows", text)
    if windows.flops_per_step and windows.flops_per_s:
        text = flops_in_words(windows.flops_per_step, windows.flops_per_s, windows.utilization)
        yield from layout.labelled("FLOPs", text)


def _slowdown(windows: Windows, layout: Layout) -> Iterator[Text]:
    if not (slowdown := windows.slowdown):
        return
    yield from layout.labelled(
        "Slowdown",
        f"A step takes {duration(slowdown.slow_s)} in the window at step {slowdown.slow_step:,}, "
        f"against {duration(slowdown.normal_s)} in the one at step {slowdown.normal_step:,}.",
    )

    def row(change: SlowerPart) -> list[str]:
        return [change.name, duration(change.normal_s), duration(change.slow_s)]

    for title, changes in (("Operator", slowdown.operators), ("Module", slowdown.modules)):
        yield from layout.table(
            [f"{title}s that grew, a step", "Normal", "Slow"],
            list(map(row, changes[:_SHOWN_OUTLIERS])),
        )


def _resources(report: RunReport, layout: Layout) -> Iterator[Text]:
    used = report.resources
    if not used:
        return
    process = _usage(used.cpu_cores, used.memory_bytes)
    if used.read_bytes:
        process += f"; {size(used.read_bytes)} read from disk"
    yield from layout.labelled("Process", process)
    if used.workers:
        workers = _usage(used.worker_cpu_cores, used.worker_memory_bytes)
        yield from layout.labelled("Workers", f"{used.workers}, together {workers}")
        if used.total_memory_bytes:
            shared = f", of which {size(used.shared_memory_bytes)} shared" * bool(
                used.shared_memory_bytes
            )
            yield from layout.labelled(
                "In all", f"peak memory {size(used.total_memory_bytes)}{shared}"
            )
    if used.device_memory_bytes is not None:
        parts = [f"peak memory {size(used.device_memory_bytes)}"]
        if used.device_utilization is not None and report.device_busy_share is None:
            parts.insert(0, f"{used.device_utilization:.0%} utilisation")
        if used.allocator_retries:
            parts.append(f"allocator retries {used.allocator_retries:,}")
        yield from layout.labelled("Device", ", ".join(parts))


def _usage(cores: float | None, memory_bytes: int) -> str:
    memory = f"peak memory {size(memory_bytes)}"
    return memory if cores is None else f"{cores:.1f} CPU cores, {memory}"


def _files(report: RunReport, layout: Layout, has_page: bool) -> Iterator[Text]:
    saved = [os.path.basename(each.path) for each in report.function_profiles]
    if saved:
        more = f", and {len(saved) - _SHOWN_PROFILES:,} more" * (len(saved) > _SHOWN_PROFILES)
        yield from layout.labelled("Profiles", ", ".join(saved[:_SHOWN_PROFILES]) + more)
    folder = _short_path(report.run.path)
    yield from layout.labelled("Run folder", folder)
    if has_page:
        yield from layout.labelled("Page", f"{folder.rstrip('/')}/{PAGE_NAME}")


def _short_path(path: str) -> str:
    try:
        return path if is_url(path) else min(path, os.path.relpath(path), key=len)
    except (OSError, ValueError):
        return path
