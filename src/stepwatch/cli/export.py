"""`stepwatch export`, which writes a run or traces in other tools' formats."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import click

from stepwatch.analysis.views.selection import Selection
from stepwatch.analysis.views.stacks import Profile, Stacks, flame_of
from stepwatch.loading.folders import run_folders
from stepwatch.loading.run_export import RunExport
from stepwatch.loading.sources import find_sources
from stepwatch.loading.trace_export import TraceExport
from stepwatch.render.exports.chrome import chrome_trace
from stepwatch.render.exports.csv import as_csv
from stepwatch.render.exports.folded import folded
from stepwatch.render.exports.speedscope import speedscope
from stepwatch.render.exports.svg import flame_svg
from stepwatch.render.files import STDOUT, check_output, write_text
from stepwatch.system.errors import InputError
from stepwatch.system.locations import shown
from stepwatch.system.stderr import say
from stepwatch.system.units import size

_Item = TypeVar("_Item")

_STACKS = {
    "python": "no Python stacks. They need a --sample-rate above 0, or with_stack",
    "operators": "no operators. Record a window of them with `stepwatch run --operators`",
    "kernels": "no kernels. They are in windows and traces that were taken on a GPU",
}
_TABLES = (
    "steps",
    "phases",
    "findings",
    "functions",
    "spans",
    "operators",
    "modules",
    "kernels",
    "trainings",
)
_OPENS_EASILY_BYTES = 200_000_000  # beyond this, a viewer in a browser may run out of memory
_MAX_SVG_NODES = 20_000  # so that a browser can still draw the flame graph


class _Export(NamedTuple):
    """What is being exported: a run or traces, and which of its stacks or tables."""

    source: "RunExport | TraceExport"
    stacks: str
    table: str

    def profiles(self) -> Iterator[Profile]:
        found = (each for each in self.source.profiles(self.stacks) if each[1])
        return self.at_least_one(found, _STACKS[self.stacks])

    def summed(self) -> Stacks:
        total: Stacks = {}
        for path, seconds in (sample for _, samples in self.profiles() for sample in samples):
            total[path] = total.get(path, 0.0) + seconds
        return total

    def at_least_one(self, items: Iterator[_Item], lack: str) -> Iterator[_Item]:
        """The same items, or an error if there are none. An empty file would explain nothing."""
        for first in items:
            return itertools.chain([first], items)
        raise InputError(f"{self.source.title} has {lack}")


_FORMATS: dict[str, Callable[[_Export], Iterator[str]]] = {
    "chrome": lambda job: chrome_trace(
        job.at_least_one(job.source.groups(), "nothing that was recorded")
    ),
    "speedscope": lambda job: speedscope(job.source.title, job.profiles()),
    "folded": lambda job: iter([folded(job.summed())]),
    "svg": lambda job: flame_svg(flame_of(job.summed(), "all", _MAX_SVG_NODES), job.source.title),
    "csv": lambda job: as_csv(job.at_least_one(job.source.rows(job.table), f"no {job.table}")),
}


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--format", "kind", type=click.Choice(list(_FORMATS)), required=True)
@click.option(
    "--out", metavar="FILE", required=True, help="A file or URL, or - for stdout. .gz is gzipped."
)
@click.option("--steps", metavar="100-120", help="Only these steps, counted from 0.")
@click.option("--ranks", metavar="0,4-7", help="Only these ranks.")
@click.option("--stage", metavar="NAME", help="Only this stage of a trainer's, such as test.")
@click.option(
    "--stacks",
    type=click.Choice(list(_STACKS)),
    help="For speedscope, folded and svg. Default: python for a run, and operators for traces.",
)
@click.option("--table", type=click.Choice(_TABLES), help="For csv. Default: steps.")
def export(
    paths: tuple[str, ...],
    kind: str,
    out: str,
    steps: str | None,
    ranks: str | None,
    stage: str | None,
    stacks: str | None,
    table: str | None,
) -> None:
    """Write a run or traces in a format that other tools open.

    chrome is a timeline for Perfetto, and svg a flame graph.
    """
    if stacks and kind in ("chrome", "csv"):
        raise InputError(f"--stacks is for speedscope, folded and svg, not {kind}. Leave it out")
    if table and kind != "csv":
        raise InputError(f"--table is for csv, not {kind}. Leave it out")
    chosen = Selection.parse(steps, "--steps"), Selection.parse(ranks, "--ranks")
    folders = run_folders(paths, stage)
    source = (
        RunExport(folders, stage, *chosen) if folders else TraceExport(find_sources(paths), *chosen)
    )
    check_output(out, source.inputs)
    job = _Export(source, stacks or source.default_stacks, table or "steps")
    if steps and not _can_cut(job, kind):
        raise InputError(
            "--steps cuts a timeline, a run's Python stacks, or the table of steps. Leave it out"
        )
    written = write_text(out, _FORMATS[kind](job))
    for note in dict.fromkeys(source.notes):
        say(f"note: {note}")
    if out != STDOUT:
        say(f"wrote {shown(out)}")
    if kind == "chrome" and written > _OPENS_EASILY_BYTES:
        say(f"warning: a viewer may not open {size(written)}. Cut it with --steps or --ranks.")


def _can_cut(job: _Export, kind: str) -> bool:
    if kind in ("chrome", "csv"):
        return job.table == "steps"
    return job.stacks == job.source.default_stacks == "python"
