"""`stepwatch report`."""

import os
import re
import sys
from pathlib import Path

import click

from stepwatch._errors import InputError
from stepwatch._run import load
from stepwatch.analysis.traces.choices import GROUPINGS, SORT_KEYS, arranged
from stepwatch.store.folder import holds_run, runs_in
from stepwatch.traces.sources import is_url, shown


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--json", "use_json", is_flag=True, help="Print one JSON object instead.")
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
    stage: str | None,
    by: str | None,
    sort_by: str | None,
    rows: int | None,
) -> None:
    """Report on a run folder, even while the run is going, or on torch.profiler traces.

    Several run folders are those of one job's nodes.
    Traces may be given as files, folders, patterns or URLs.
    """
    runs = [path for path in paths if _is_or_holds_a_run(path)]
    if not runs and stage is not None:
        raise InputError(f"--stage needs a run folder, and {paths[0]} is none. Leave it out")
    if not runs:
        click.echo(_on_traces(paths, use_json, by or "name", sort_by, rows))
        return
    if len(runs) < len(paths):
        raise InputError(f"{runs[0]} is a run, and is reported alone. Leave out the other paths")
    from msgspec.structs import replace

    from stepwatch._report import report_on

    analysed = report_on(load(*runs)._folders, by or "name", stage)
    if is_url(runs[0]):
        analysed = replace(analysed, run=replace(analysed.run, path=shown(runs[0])))
    if use_json:
        from stepwatch.render.json import as_json

        operators = arranged(analysed.operators, sort_by or "total_s", rows)
        click.echo(as_json(replace(analysed, operators=operators)))
    else:
        from stepwatch.render.layout import ROWS
        from stepwatch.render.terminal import as_text

        click.echo(as_text(analysed, sys.stdout, sort_by, ROWS if rows is None else rows))


def _is_or_holds_a_run(path: str) -> bool:
    if is_url(path):
        from stepwatch._remote import holds_run_at

        return not re.search(r"[*?]|\.(json|gz)$|^https?:", path) and holds_run_at(path)
    folder = Path(os.path.expanduser(path))
    try:
        return folder.is_dir() and (holds_run(folder) or bool(runs_in(folder)))
    except OSError:  # which reading it as traces will explain
        return False


def _on_traces(
    paths: tuple[str, ...], use_json: bool, by: str, sort_by: str | None, rows: int | None
) -> str:
    from msgspec.structs import replace

    from stepwatch._trace_files import report_on_files
    from stepwatch.cli.progress import reading
    from stepwatch.traces.sources import find_sources

    sources = find_sources(paths)
    sizes = [each.size_bytes for each in sources]
    with reading(None if None in sizes else sum(filter(None, sizes))) as on_read:
        analysed = report_on_files(sources, by, on_read)
    if use_json:
        from stepwatch.render.json import as_json

        traces = [
            replace(each, operators=arranged(each.operators, sort_by or "total_s", rows))
            for each in analysed.traces
        ]
        return as_json(replace(analysed, traces=traces))

    from stepwatch.analysis.traces.totals import total_of
    from stepwatch.render.layout import ROWS
    from stepwatch.render.traces import as_text

    total = total_of(analysed.traces)
    return as_text(analysed, total, sys.stdout, sort_by, ROWS if rows is None else rows)
