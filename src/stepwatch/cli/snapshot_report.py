"""The part of `stepwatch report` that is for `torch.cuda.memory` snapshots."""

import sys

from msgspec.structs import replace

from stepwatch.loading.snapshots import report_on_snapshot_file
from stepwatch.loading.sources import TraceFile
from stepwatch.render.files import check_output, write_text
from stepwatch.render.json import as_json
from stepwatch.render.terminal.layout import ROWS
from stepwatch.render.terminal.snapshot import snapshot_text
from stepwatch.system.errors import InputError


def report_on_snapshot(
    sources: list[TraceFile],
    use_json: bool,
    html: str | None,
    by: str | None,
    sort_by: str | None,
    rows: int | None,
) -> str:
    """Write the page if one is asked for, and return the text or JSON to print."""
    source, *others = sources
    if others:
        raise InputError(
            f"memory snapshots are read one at a time, and these are {len(sources):,} files. "
            f"Name one, such as {source.name}"
        )
    if by or sort_by:
        flag = "--by" if by else "--sort"
        raise InputError(f"{flag} is for operators, and a memory snapshot has none. Leave it out")
    if html:
        check_output(html, [source.location])
    analysed = report_on_snapshot_file(source)
    if html:
        from stepwatch.render.page.snapshot import snapshot_page  # which loads Jinja

        write_text(html, [snapshot_page(analysed)])
    if use_json:
        devices = [replace(each, lines=each.lines[:rows]) for each in analysed.devices]
        return as_json(replace(analysed, devices=devices))

    return snapshot_text(analysed, sys.stdout, ROWS if rows is None else rows)
