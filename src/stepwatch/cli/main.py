"""The `stepwatch` command."""

import atexit
import gc
import importlib
import os
import sys

import click

from stepwatch.system.errors import InputError
from stepwatch.system.package import __version__
from stepwatch.system.stderr import say

_BAD_USAGE, _INTERRUPTED = 2, 130  # the exit statuses that shells use for those
# New objects between two garbage collections. Most of a command's come from its imports and are
# never garbage, yet searching them at Python's own pace takes a twentieth of a small report.
_COLLECT_EVERY = 100_000
# Each is a function in the module of its name, whose docstring begins with this sentence.
_COMMANDS = {
    "run": "Run a training script, unchanged, and report where its time went.",
    "report": "Report on a run folder, even while the run is going, or on torch.profiler traces.",
    "top": "Watch a run's latest steps from its folder, until it ends or q is pressed.",
    "capture": "Have a live run take a window of operators, at the same steps on all ranks.",
    "compare": "Say how the time per step changed, and what explains it.",
    "export": "Write a run or traces in a format that other tools open.",
}


class _Commands(click.Group):
    """The group of commands. It imports only the one that is asked for, and none for `--help`."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        listed = click.Group(commands=[click.Command(x, help=y) for x, y in _COMMANDS.items()])
        vars(listed)["list_commands"] = self.list_commands  # in our order
        listed.format_commands(ctx, formatter)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"stepwatch.cli.{cmd_name}"), cmd_name
        )
        return command


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    invoke_without_command=True,
)
@click.version_option(__version__, message="stepwatch %(version)s")
@click.pass_context
def stepwatch(context: click.Context) -> None:
    """Show where a PyTorch training run spends its time."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help(), err=True)
        sys.exit(_BAD_USAGE)


def main() -> None:
    gc.set_threshold(_COLLECT_EVERY)  # a script has an interpreter of its own
    atexit.register(gc.freeze)  # or Python searches all that was imported for garbage as it exits
    try:
        stepwatch.main(prog_name="stepwatch", standalone_mode=False)
    except click.UsageError as error:
        command_path = error.ctx.command_path if error.ctx else "stepwatch"
        say(f"error: {error.format_message()} See `{command_path} --help`.")
        sys.exit(_BAD_USAGE)
    except InputError as error:
        say(f"error: {error}.")
        sys.exit(_BAD_USAGE)
    except OSError as error:
        say(f"error: {error}.")
        os._exit(_BAD_USAGE)  # flushing stdout would only fail again
    except click.Abort:
        sys.exit(_INTERRUPTED)
