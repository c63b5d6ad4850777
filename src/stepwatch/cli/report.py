"""`stepwatch report`."""

import sys
from pathlib import Path
from typing import NamedTuple

import click
from msgspec.structs import replace

from stepwatch.analysis.trace.table_rows import GROUPINGS, SORT_KEYS, arranged
from stepwatch.analysis.trace.totals import total_of
from stepwatch.analysis.views.run import views_of
from stepwatch.cli.inputs import run_folders
from stepwatch.cli.progress import reading
from stepwatch.loading.runs import open_run
from stepwatch.loading.sources import find_sources
from stepwatch.loading.traces import report_on_files, report_with_view
from stepwatch.render.files import STDOUT, check_output, write_text
from stepwatch.render.json import as_json
from stepwatch.render.terminal.layout import ROWS
from stepwatch.render.terminal.run import run_text
from stepwatch.render.terminal.traces import trace_text
from stepwatch.system.errors import InputError
from stepwatch.system.locations import is_url, shown
from stepwatch.system.stderr import say


class _Options(NamedTuple):
    use_json: bool
    html: str | None
    by: str
    sort_by: str | None
    rows: int | None


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--json", "use_json", is_flag=True, help="Print one JSON object instead.")
@click.option("--html", metavar="FILE", help="Write the report as a page too.")
@click.option("--stage", metavar="NAME", help="Report on one stage of a trainer's, such as test.")
@click.option("--by", type=click.Choice(GROUPINGS), help="Split operators' rows by this too.")
@click.option(
    "--sort",
    "sort_by",
    type=click.Choice(SORT_KEYS),
    metavar="COLUMN",
    help=f"Sort operators by one of {', '.join(SORT_KEYS)}.",
)
@click.option("--rows", type=click.IntRange(0), metavar="N", help="Rows in a table. Default: 10.")
def report(
    paths: tuple[str, ...],
    use_json: bool,
    html: str | None,
    stage: str | None,
    by: str | None,
    sort_by: str | None,
    rows: int | None,
) -> None:
    """Report on a run folder, even while the run is going, or on torch.profiler traces.

    Several run folders are those of one job's nodes.
    Traces may be given as files, folders, patterns or URLs.
    """
    if html is not None:
        check_output(html)
    if html == STDOUT and use_json:
        raise InputError("--json and --html - would both print to stdout. Give --html a file")
    options = _Options(use_json, html, by or "name", sort_by, rows)
    folders = run_folders(paths, stage)
    text = _on_run(folders, paths[0], stage, options) if folders else _on_traces(paths, options)
    if html != STDOUT:
        click.echo(text)
    if html and html != STDOUT:
        say(f"wrote {shown(html)}")


def _on_run(folders: list[Path], given: str, stage: str | None, options: _Options) -> str:
    use_json, html, by, sort_by, rows = options
    opened = open_run(folders).only(stage)
    analysed = opened.report(by)
    if is_url(given):
        analysed = replace(analysed, run=replace(analysed.run, path=shown(given)))
    if html:
        from stepwatch.render.page import run_page

        write_text(html, [run_page(analysed, views_of(opened.stages, analysed))])
    if use_json:
        operators = arranged(analysed.operators, sort_by or "total_s", rows)
        return as_json(replace(analysed, operators=operators))

    return run_text(analysed, sys.stdout, sort_by, ROWS if rows is None else rows)


def _on_traces(paths: tuple[str, ...], options: _Options) -> str:
    use_json, html, by, sort_by, rows = options
    sources = find_sources(paths)
    if html:
        from stepwatch.render.page import trace_page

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
