"""What a run's terminal report says of its windows."""

from collections.abc import Iterator

from rich.text import Text

from stepwatch._units import counted, duration, flop_count
from stepwatch.analysis.run_report import Change, RunReport, Windows
from stepwatch.render.layout import Layout
from stepwatch.render.trace_tables import kernel_table, module_table, operator_table

_SHOWN = 5


def window_sections(
    report: RunReport, layout: Layout, sort_by: str | None, rows: int
) -> list[Iterator[Text]]:
    if not report.windows.requested:
        return []
    return [
        _overview(report.windows, layout),
        _slowdown(report.windows, layout),
        operator_table(report.operators, layout, sort_by, rows),
        module_table(report.modules, layout, rows),
        kernel_table(report.kernels, layout, rows),
    ]


def _overview(windows: Windows, layout: Layout) -> Iterator[Text]:
    text = f"{windows.captured:,} captured of {windows.requested:,} requested"
    if windows.kept:
        which = "The tables below add up " + (
            f"the {len(windows.kept):,} that are kept, with "
            if len(windows.kept) < windows.captured
            else ""
        )
        steps = sum(each.steps for each in windows.kept)
        text += f", which stalled training for {duration(windows.stall_s)}. "
        text += which + (f"{counted(steps, 'step')}." if steps else "all that was recorded.")
    yield from layout.labelled("Windows", text)
    if windows.flops_per_step and windows.flops_per_s:
        text = f"{flop_count(windows.flops_per_step)}FLOP a step, at "
        text += f"{flop_count(windows.flops_per_s)}FLOP/s"
        if windows.utilization is not None:
            text += f": {windows.utilization:.1%} of the peak"
        yield from layout.labelled("Model", text)


def _slowdown(windows: Windows, layout: Layout) -> Iterator[Text]:
    if not (slowdown := windows.slowdown):
        return
    yield from layout.labelled(
        "Slowdown",
        f"A step takes {duration(slowdown.slow_s)} in the window at step {slowdown.slow_step:,}, "
        f"against {duration(slowdown.normal_s)} in the one at step {slowdown.normal_step:,}.",
    )

    def row(change: Change) -> list[str]:
        return [change.name, duration(change.normal_s), duration(change.slow_s)]

    for title, changes in (("Operator", slowdown.operators), ("Module", slowdown.modules)):
        yield from layout.table(
            [f"{title}s that grew, a step", "Normal", "Slow"], list(map(row, changes[:_SHOWN]))
        )
