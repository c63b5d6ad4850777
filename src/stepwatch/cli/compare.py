"""`stepwatch compare`, which sets two runs or two sets of traces side by side."""

import math
import sys

import click

from stepwatch.analysis.compare import changes
from stepwatch.analysis.compare.sides import MeasuredSide, of_run, of_traces
from stepwatch.cli.progress import reading
from stepwatch.loading.folders import run_folders
from stepwatch.loading.runs import open_run
from stepwatch.loading.sources import find_sources
from stepwatch.loading.traces import report_on_files
from stepwatch.render.json import as_json
from stepwatch.render.terminal.comparison import as_markdown, as_text
from stepwatch.system.errors import InputError
from stepwatch.system.locations import shown

_FAILED_GATE = 1


@click.command()
@click.argument("before")
@click.argument("after")
@click.option(
    "--fail-above",
    metavar="5%",
    help="Exit 1 if steps are slower by more than this, and by more than the noise.",
)
@click.option("--json", "use_json", is_flag=True, help="Print one JSON object instead.")
@click.option("--markdown", is_flag=True, help="Print Markdown instead, as for a pull request.")
@click.option("--stage", metavar="NAME", help="Compare one stage of a trainer's, such as test.")
@click.option(
    "--rows", type=click.IntRange(0), default=5, metavar="N", help="Rows in a table. Default: 5."
)
def compare(
    before: str,
    after: str,
    fail_above: str | None,
    use_json: bool,
    markdown: bool,
    stage: str | None,
    rows: int,
) -> None:
    """Say how the time per step changed, and what explains it.

    BEFORE and AFTER are both run folders, or both traces: a file, a folder or a pattern.
    """
    if use_json and markdown:
        raise InputError("--json and --markdown can't both be printed. Give one")
    threshold = None if fail_above is None else _share(fail_above)
    old, new = _measured(before, stage), _measured(after, stage)
    if old.kind != new.kind:
        run, traces = (old, new) if old.kind == "runs" else (new, old)
        raise InputError(
            f"{run.path} is a run and {traces.path} is traces, whose steps the profiler slows. "
            "Give two of a kind; a run's own traces are in its windows/ folder"
        )
    comparison = changes.compare(old, new, threshold)
    if use_json:
        click.echo(as_json(comparison))
    elif markdown:
        click.echo(as_markdown(comparison, rows).encode())
    else:
        click.echo(as_text(comparison, sys.stdout, rows))
    if comparison.gate and comparison.gate.failed:
        sys.exit(_FAILED_GATE)


def _share(text: str) -> float:
    """The share that `--fail-above` gives. Up to 1 it needs its % sign, since 0.5 could be half."""
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not (0 <= percent < math.inf and (text.strip().endswith("%") or not 0 < percent <= 1)):
        raise InputError(f"--fail-above can't be {text!r}. Give a percentage, such as 5%")
    return percent / 100


def _measured(path: str, stage: str | None) -> MeasuredSide:
    if folders := run_folders([path], stage):
        opened = open_run(folders).only(stage)
        return of_run(next(iter(opened.stages.values())), opened.report(), shown(path))

    with reading(sources := find_sources([path])) as on_read:
        return of_traces(report_on_files(sources, "name", on_read), shown(path))
