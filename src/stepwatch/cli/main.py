"""The `stepwatch` command."""

import importlib
import os
import sys

import click

from stepwatch.system.errors import InputError
from stepwatch.system.package import __version__
from stepwatch.system.stderr import say

_BAD_USAGE = 2
# Each is a function in the module of its name.
_COMMANDS = ("run", "report", "top", "capture", "compare", "export")


class _Commands(click.Group):
    """Imports only the command that is asked for."""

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
        sys.exit(130)
