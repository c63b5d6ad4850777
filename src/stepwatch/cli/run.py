"""`stepwatch run`."""

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import Any, NoReturn

import click
from msgspec.structs import replace

from stepwatch.api.options import check_settings
from stepwatch.cli.window_options import window_options, window_settings
from stepwatch.launch.final_report import LaunchedRun
from stepwatch.launch.supervisor import exit_like, supervise
from stepwatch.launch.target import Target, find_target
from stepwatch.launch.watcher import become, become_watched, open_listener
from stepwatch.record.lifecycle import environment
from stepwatch.record.lifecycle.launch import claim_folder, describe_launch, has_other_nodes
from stepwatch.store.folder import NoDefaultFolder
from stepwatch.system.errors import InputError
from stepwatch.system.locations import is_url
from stepwatch.system.stderr import say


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
        _run_unrecorded(target)

    job = "nodes" * has_other_nodes(target.command)
    launch = describe_launch(target.command, target.script, settings, in_process=False, job=job)
    # Only a parent keeps the job open for the last upload after a crash.
    listener = open_listener() if target.is_our_python and not is_url(out or "") else None
    launch = replace(launch, is_in_place=listener is not None)
    try:
        launch_file, upload = claim_folder(
            out, launch, target.label, lambda text: say(f"warning: {text}")
        )
    except NoDefaultFolder as error:
        say(f"warning: {error}, with --out. Training goes on, unrecorded.")
        _run_unrecorded(target)
    opened = LaunchedRun(launch, launch_file, upload, quiet)
    variables = os.environ | environment.joining([str(launch_file)], os.environ)
    try:
        with _starting(target):
            if listener:
                become_watched(target.command, variables, listener, opened)
            if upload:
                upload.start()
            ending = supervise(target.command, variables)
    except InputError:
        with contextlib.suppress(OSError):  # nothing ran, so the folder is free to use again
            launch_file.unlink()
            if out is None:
                launch_file.parent.rmdir()
        raise
    # From here on, nothing may change the exit status.
    signal.signal(signal.SIGINT, lambda *_: exit_like(ending))
    opened.close(ending)
    exit_like(ending)


def _run_unrecorded(target: Target) -> NoReturn:
    with _starting(target):
        if os.name == "posix":
            become(target.command, dict(os.environ))
        exit_like(supervise(target.command, dict(os.environ)))


@contextlib.contextmanager
def _starting(target: Target) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"can't start {target.command[0]}: {error.strerror}") from None
