"""`stepwatch run`."""

import contextlib
import functools
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stepwatch._errors import InputError
from stepwatch._output import write_text
from stepwatch._remote import Upload
from stepwatch._stderr import write_stderr
from stepwatch.attach import environment
from stepwatch.cli.messages import say
from stepwatch.cli.supervisor import Ending, exit_like, supervise
from stepwatch.cli.target import Target, find_target
from stepwatch.cli.window_options import window_options, window_settings
from stepwatch.record.identity import rank_and_world_size
from stepwatch.record.joining import belongs_with, has_other_nodes
from stepwatch.record.launch import describe_launch
from stepwatch.record.settings import check_settings
from stepwatch.store.folder import PAGE_NAME, NoDefaultFolder, claim, end_launch, wait_for_launches
from stepwatch.store.records import Outcome
from stepwatch.traces.locations import is_url

if TYPE_CHECKING:
    from stepwatch.analysis.run_report import RunReport


class _RunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Our options end at the script, `-m` or `--`. Click would drop `--` and reject `-m`."""
        with_values = {
            name
            for option in self.params
            if isinstance(option, click.Option) and not option.is_flag
            for name in option.opts
        }
        at = 0
        while at < len(args) and args[at].startswith("-") and not _starts_target(args[at]):
            at += 2 if args[at] in with_values else 1
        ctx.obj = args[at:]
        return super().parse_args(ctx, args[:at])


def _starts_target(argument: str) -> bool:
    return argument == "--" or argument.startswith("-m")


@click.command(
    cls=_RunCommand,
    options_metavar="[OPTIONS] SCRIPT [ARGS] | -m MODULE [ARGS] | -- COMMAND [ARGS]",
)
@click.option(
    "--out",
    metavar="DIR",
    help="The run folder, or a URL. Default: a new one under stepwatch-runs/.",
)
@click.option(
    "--quiet", is_flag=True, help="Print no report at the end. The page is still written."
)
@click.option(
    "--sample-rate",
    type=float,
    metavar="HZ",
    help="Stack samples a second; 0 for none. Default: 100, falling as the run goes on.",
)
@click.option(
    "--functions",
    multiple=True,
    metavar="SPAN",
    help="Profile this span exactly with cProfile, and save a .prof file. May be repeated.",
)
@window_options
@click.pass_obj
def run(
    arguments: list[str],
    /,
    out: str | None,
    quiet: bool,
    sample_rate: float | None,
    functions: tuple[str, ...],
    **for_windows: Any,
) -> None:
    """Run a training script, unchanged, and report where its time went.

    The report goes to stderr, and the exit status is the script's own.
    """
    if out and out.startswith("-"):
        raise InputError(f"--out needs a folder, and {out} looks like an option")
    settings = check_settings(sample_rate, functions, window_settings(**for_windows))
    target = find_target(arguments)
    if environment.is_disabled():
        exit_like(_supervise(target, dict(os.environ)))

    job = "nodes" * has_other_nodes(target.command)
    launch = describe_launch(target.command, target.script, settings, in_process=False, job=job)
    upload = Upload(out, lambda text: say(f"warning: {text}")) if out and is_url(out) else None
    joins = functools.partial(belongs_with, launch)
    try:
        launch_file = claim(
            upload.folder if upload else out,
            launch,
            target.label,
            joins=joins,
            shown=upload.shown if upload else None,
        )
    except NoDefaultFolder as error:
        say(f"warning: {error}, with --out. Training goes on, unrecorded.")
        exit_like(_supervise(target, dict(os.environ)))
    if upload:
        upload.start()
    variables = environment.joining([str(launch_file)], os.environ)
    try:
        ending = _supervise(target, os.environ | variables)
    except InputError:
        with contextlib.suppress(OSError):  # nothing ran, so the folder is free to use again
            launch_file.unlink()
            if out is None:
                launch_file.parent.rmdir()
        raise

    # From here on, nothing may change the exit status.
    end_launch(launch_file, launch, _outcome(ending), ending.exit_code)
    signal.signal(signal.SIGINT, lambda *_: exit_like(ending))
    is_first = not (rank_and_world_size() or (0, 1))[0]
    report, has_page = _conclude(launch_file.parent) if is_first else (None, False)
    is_uploaded = upload and upload.finish()
    if report and not quiet:
        _print_report(report, has_page, upload.shown if upload and is_uploaded else None)
    if is_uploaded:
        shutil.rmtree(launch_file.parent, ignore_errors=True)
    exit_like(ending)


def _supervise(target: Target, variables: dict[str, str]) -> Ending:
    try:
        return supervise(target.command, variables)
    except OSError as error:
        raise InputError(f"can't start {target.command[0]}: {error.strerror}") from None


def _outcome(ending: Ending) -> Outcome:
    interrupting = {signal.SIGINT, signal.SIGTERM}
    was_killed = ending.exit_code < 0 and -ending.exit_code not in interrupting
    if not was_killed and interrupting & (ending.signals_received | {-ending.exit_code}):
        return "interrupted"
    return "failed" if ending.exit_code else "complete"


def _conclude(folder: Path) -> "tuple[RunReport | None, bool]":
    """The report, and whether its page was written."""
    report = None
    try:
        from stepwatch._stages import open_run

        wait_for_launches(folder)
        report = (opened := open_run([folder])).report()
        write_text(str(folder / PAGE_NAME), [opened.page(report)])
    except Exception as error:
        say(f"no {'page' if report else 'report'}: {error}.")
        return report, False
    return report, True


def _print_report(report: "RunReport", has_page: bool, url: str | None) -> None:
    try:
        from msgspec.structs import replace

        from stepwatch.render.terminal import as_text

        report = replace(report, run=replace(report.run, path=url or report.run.path))
        write_stderr(f"\n{as_text(report, sys.stderr, has_page=has_page)}\n")
    except Exception as error:
        say(f"no report: {error}.")
