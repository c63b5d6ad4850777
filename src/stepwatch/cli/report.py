"""`stepwatch report`."""

import sys

import click

from stepwatch._run import load


@click.command()
@click.argument("path")
@click.option("--json", "use_json", is_flag=True, help="Print one JSON object instead.")
def report(path: str, use_json: bool) -> None:
    """Report on a run folder, even while the run is going."""
    analysed = load(path).report()
    if use_json:
        from stepwatch.render.json import as_json

        click.echo(as_json(analysed))
    else:
        from stepwatch.render.terminal import as_text

        click.echo(as_text(analysed, sys.stdout))
