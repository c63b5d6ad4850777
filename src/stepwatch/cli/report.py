"""`stepwatch report`, and its part for run folders. Traces and snapshots each have a file."""

import sys
from pathlib import Path

import click
from msgspec.structs import replace

from stepwatch.analysis.trace.table_rows import GROUPINGS, SORT_KEYS, arranged
from stepwatch.loading.folders import run_folders
from stepwatch.loading.runs import open_run
from stepwatch.render.files import STDOUT, check_output, write_text
from stepwatch.render.json import as_json
from stepwatch.render.terminal.layout import ROWS
from stepwatch.render.terminal.run import run_text
from stepwatch.system.errors import InputError
from stepwatch.system.locations import is_url, shown
from stepwatch.system.stderr import say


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
    A torch.cuda.memory snapshot (a .pickle file) gives its peak and fragmentation.
    """
    if html is not None:
        check_output(html)
    if html == STDOUT and use_json:
        raise InputError("--json and --html - would both print to stdout. Give --html a file")
    if folders := run_folders(paths, stage):
        text = _report_on_run(folders, paths[0], stage, use_json, html, by or "name", sort_by, rows)
    else:
        text = _report_on_files(paths, use_json, html, by, sort_by, rows)
    if html != STDOUT:
        click.echo(text)
    if html and html != STDOUT:
        say(f"wrote {shown(html)}")


def _report_on_files(
    paths: tuple[str, ...],
    use_json: bool,
    html: str | None,
    by: str | None,
    sort_by: str | None,
    rows: int | None,
) -> str:
    # A run needs neither reader, and each kind of file needs only its own.
    from stepwatch.loading.sources import are_pickles, find_files

    if are_pickles(sources := find_files(paths)):
        from stepwatch.cli.snapshot_report import report_on_snapshot

        return report_on_snapshot(sources, use_json, html, by, sort_by, rows)
    from stepwatch.cli.trace_report import report_on_traces

    return report_on_traces(sources, use_json, html, by or "name", sort_by, rows)


def _report_on_run(
    folders: list[Path],
    given: str,
    stage: str | None,
    use_json: bool,
    html: str | None,
    by: str,
    sort_by: str | None,
    rows: int | None,
) -> str:
    """Write the page if one is asked for, and return the text or JSON to print."""
    opened = open_run(folders).only(stage)
    analysed = opened.report(by)
    if is_url(given):
        analysed = replace(analysed, run=replace(analysed.run, path=shown(given)))
    if html:
        # Only a page needs its views, and Jinja.
        from stepwatch.analysis.views.run import views_of
        from stepwatch.render.page import run_page

        write_text(html, [run_page(analysed, views_of(opened.run, opened.stages, analysed))])
    if use_json:
        operators = arranged(analysed.operators, sort_by or "total_s", rows)
        return as_json(replace(analysed, operators=operators))

    return run_text(analysed, sys.stdout, sort_by, ROWS if rows is None else rows)
