"""The part of `stepwatch report` that is for torch.profiler traces."""

import sys

from msgspec.structs import replace

from stepwatch.analysis.trace.table_rows import arranged
from stepwatch.analysis.trace.totals import total_of
from stepwatch.cli.progress import reading
from stepwatch.loading.sources import TraceFile
from stepwatch.loading.traces import report_on_files, report_with_view
from stepwatch.render.files import check_output, write_text
from stepwatch.render.json import as_json
from stepwatch.render.terminal.layout import ROWS
from stepwatch.render.terminal.traces import trace_text


def report_on_traces(
    sources: list[TraceFile],
    use_json: bool,
    html: str | None,
    by: str,
    sort_by: str | None,
    rows: int | None,
) -> str:
    """Write the page if one is asked for, and return the text or JSON to print."""
    if html:
        from stepwatch.render.page import trace_page  # which loads Jinja

        with reading(sources) as on_read:
            analysed, view = report_with_view(sources, by, on_read)
        check_output(html, [each.file for each in analysed.traces])
        write_text(html, [trace_page(analysed, total_of(analysed.traces), view)])
    else:
        with reading(sources) as on_read:
            analysed = report_on_files(sources, by, on_read)
    if use_json:
        traces = [
            replace(each, operators=arranged(each.operators, sort_by or "total_s", rows))
            for each in analysed.traces
        ]
        return as_json(replace(analysed, traces=traces))

    total = total_of(analysed.traces)
    return trace_text(analysed, total, sys.stdout, sort_by, ROWS if rows is None else rows)
