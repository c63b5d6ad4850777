"""A report on a memory snapshot in 80 columns."""

import os
from collections.abc import Iterator
from typing import TextIO

from rich.text import Text

from stepwatch.analysis.naming import located
from stepwatch.analysis.schema.snapshot import SnapshotDevice, SnapshotReport
from stepwatch.render.columns import fitted
from stepwatch.render.snapshot_labels import (
    STATE_TITLES,
    kind_label,
    labelled_states,
    line_label,
    moment_label,
)
from stepwatch.render.terminal.layout import LABEL_WIDTH, ROWS, WIDTH, Layout, page
from stepwatch.system.units import count, counted, percent, size


def snapshot_text(
    report: SnapshotReport, for_stream: TextIO | None = None, rows: int = ROWS
) -> str:
    def sections(layout: Layout) -> Iterator[Iterator[Text]]:
        yield _heading(report, layout)
        yield _verdict(report, layout)
        for device in report.devices:
            yield _overview(device, layout)
            yield _kinds(device, layout)
            yield _lines(device, layout, rows)
            yield _states(device, layout)
        yield layout.notes(report.notes)

    return page(sections, for_stream)


def _heading(report: SnapshotReport, layout: Layout) -> Iterator[Text]:
    what = fitted(layout.safe(os.path.basename(report.file)), WIDTH - LABEL_WIDTH - 1)
    yield Text.assemble(("stepwatch".ljust(LABEL_WIDTH + 1), "bold"), what)


def _verdict(report: SnapshotReport, layout: Layout) -> Iterator[Text]:
    yield from layout.labelled("Verdict", report.verdict)
    for advice in report.advice:
        yield from layout.labelled("Try", advice)


def _overview(device: SnapshotDevice, layout: Layout) -> Iterator[Text]:
    parts = [counted(device.entries, "event") if device.entries else "no history"]
    parts += [f"at most {size(device.max_reserved_bytes)} reserved"] * bool(device.peak)
    parts += ["expandable segments"] * device.has_expandable_segments
    parts += [f"out of memory {counted(device.oom_count, 'time')}"] * bool(device.oom_count)
    yield from layout.labelled(f"Device {device.index}", ", ".join(parts))
    if device.peak:
        place = f", reached in {located(device.peak_where)}" if device.peak_where else ""
        yield from layout.labelled("Peak memory", size(device.peak.allocated_bytes) + place)


def _kinds(device: SnapshotDevice, layout: Layout) -> Iterator[Text]:
    rows = [
        [kind_label(x.kind), size(x.size_bytes), percent(x.share), count(x.blocks)]
        for x in device.kinds
    ]
    return layout.table([f"Inferred kind, {moment_label(device)}", "Size", "Share", "Blocks"], rows)


def _lines(device: SnapshotDevice, layout: Layout, limit: int) -> Iterator[Text]:
    rows = [
        [line_label(x), kind_label(x.kind), size(x.size_bytes), percent(x.share), count(x.blocks)]
        for x in device.lines[:limit]
    ]
    titles = [f"Line, {moment_label(device)}", "Kind", "Size", "Share", "Blocks"]
    yield from layout.table(titles, rows, left=2)
    yield from layout.more(len(device.lines) - len(rows), "--rows")


def _states(device: SnapshotDevice, layout: Layout) -> Iterator[Text]:
    rows = [
        [label, *(size(getattr(state, key)) for key in STATE_TITLES)]
        for label, state in labelled_states(device)
    ]
    return layout.table(["Segments", *STATE_TITLES.values()], rows)
