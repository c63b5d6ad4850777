"""A report on a memory snapshot as one HTML file."""

import os
from collections.abc import Iterator

from stepwatch.analysis.naming import located
from stepwatch.analysis.schema.snapshot import (
    SnapshotDevice,
    SnapshotKind,
    SnapshotLine,
    SnapshotReport,
)
from stepwatch.analysis.views.view import View
from stepwatch.render.columns import fitted
from stepwatch.render.page.document import Figure, Part, document
from stepwatch.render.page.tables import Table, TableRow
from stepwatch.render.phases import table_of
from stepwatch.render.snapshot_labels import (
    STATE_TITLES,
    kind_label,
    labelled_states,
    line_label,
    moment_label,
)
from stepwatch.system.units import count, percent, size

_MAX_LINES = 1000  # in a table, which bounds the page's size
_MAX_NAME = 240  # characters in a cell
_FIGURES = ["Size", "Share", "Blocks"]


def snapshot_page(report: SnapshotReport) -> str:
    def on(device: SnapshotDevice) -> str:
        return f", device {device.index}" * (len(report.devices) > 1)

    part = Part(
        title="memory snapshot",
        verdict=" ".join([report.verdict, *report.advice]),
        findings=[],
        figures=[x for each in report.devices for x in _figures(each, on(each))],
        phases=table_of({}),
        tables=[x for each in report.devices for x in _tables(each, on(each)) if x.rows],
        device=None,
        notes=report.notes,
        view=View(),
    )
    return document(os.path.basename(report.file), "trace", [part])


def _figures(device: SnapshotDevice, on: str) -> Iterator[Figure]:
    if device.peak:
        place = f"reached in {located(device.peak_where)}" if device.peak_where else ""
        yield f"Peak memory{on}", size(device.peak.allocated_bytes), fitted(place, _MAX_NAME)
        yield f"Reserved{on}", size(device.max_reserved_bytes), "at most"
    yield f"Allocated{on}", size(device.final.allocated_bytes), "at the snapshot"
    if device.ooms:
        last = f"the last for {size(device.ooms[-1].requested_bytes)}"
        yield f"Failed requests{on}", count(device.oom_count), last


def _tables(device: SnapshotDevice, on: str) -> Iterator[Table]:
    held = f"What was allocated {moment_label(device)}"
    rows = [_row([kind_label(x.kind)], x, device.kinds[0]) for x in device.kinds]
    about = f"{held}. Kinds are inferred from stacks and lifetimes."
    yield Table(f"Kinds{on}", about, ["Kind"], _FIGURES, rows, 0)

    rows = [
        _row([fitted(line_label(x), _MAX_NAME), kind_label(x.kind)], x, device.lines[0])
        for x in device.lines[:_MAX_LINES]
    ]
    about = f"{held}, by the innermost line of your own."
    if len(device.lines) > len(rows):  # the table's own sentence would point to `export`
        about += f" {len(device.lines) - len(rows):,} smaller ones are left out; --json has them."
    yield Table(f"Lines{on}", about, ["Line", "Kind"], _FIGURES, rows, 0)

    rows = [
        TableRow(
            [label],
            [(size(getattr(state, key)), getattr(state, key)) for key in STATE_TITLES],
            state.reserved_bytes / (device.max_reserved_bytes or 1),
        )
        for label, state in labelled_states(device)
    ]
    about = "Fragmented is what is free in segments that also hold a block, and so can't go back."
    titles = list(STATE_TITLES.values())
    yield Table(f"Segments{on}", about, ["Moment"], titles, rows, 0, is_sorted=False)


def _row(
    texts: list[str], each: SnapshotKind | SnapshotLine, largest: SnapshotKind | SnapshotLine
) -> TableRow:
    figures: list[tuple[str, float | None]] = [
        (size(each.size_bytes), each.size_bytes),
        (percent(each.share), each.share),
        (count(each.blocks), each.blocks),
    ]
    return TableRow(texts, figures, each.size_bytes / (largest.size_bytes or 1))
