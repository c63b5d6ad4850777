"""`stepwatch top`, the live view of a run in the terminal."""

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator

import click
from rich.console import Console
from rich.live import Live as Screen
from rich.text import Text

from stepwatch.analysis.reports.live import LiveReport
from stepwatch.loading.folders import local_run_folder
from stepwatch.loading.live import LiveReader
from stepwatch.render.terminal.layout import Layout, page
from stepwatch.render.terminal.top import top_lines
from stepwatch.system.errors import InputError
from stepwatch.system.locations import is_url

_SECONDS = click.FloatRange(0.1, 1e7)  # from a busy loop's edge to longer than any run
_REST = 3  # times as long as a look took, so that a large run does not cost a whole core


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "--interval", type=_SECONDS, default=1, metavar="SECONDS", help="Between updates. Default: 1."
)
@click.option(
    "--last",
    type=_SECONDS,
    default=30,
    metavar="SECONDS",
    help="How far back the figures go, with at least 30 steps. Default: 30.",
)
@click.option("--once", is_flag=True, help="Print the view and leave, as without a terminal.")
def top(runs: tuple[str, ...], interval: float, last: float, once: bool) -> None:
    """Watch a run's latest steps from its folder, until it ends or q is pressed.

    Several run folders are those of one job's nodes.
    """
    if any(map(is_url, runs)):
        raise InputError("a run can't be followed through a URL. Use `stepwatch report` for that")
    reader, console = LiveReader(list(map(local_run_folder, runs)), last), Console(highlight=False)
    live = reader.look()
    if not once and sys.stdout.isatty() and not console.is_dumb_terminal:
        live = _follow(reader, live, console, interval)
    click.echo(page(lambda layout: [top_lines(live, layout, None)], sys.stdout))


def _follow(
    reader: LiveReader, live: LiveReport, console: Console, interval_s: float
) -> LiveReport:
    layout, stepped_at, took_s = Layout(console, console.encoding), time.monotonic(), 0.0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the terminal stays as we set it
    with (
        contextlib.suppress(KeyboardInterrupt),
        _keyboard() as quits_within,
        Screen(console=console, screen=True, auto_refresh=False) as screen,
    ):
        while live.report.status == "running":
            lines = top_lines(live, layout, console.height - 1, time.monotonic() - stepped_at)
            lines += [*[Text()] * (console.height - 1 - len(lines)), Text("q quits", "dim")]
            text = Text("\n", no_wrap=True, overflow="crop").join(lines)
            screen.update(text, refresh=True)
            if quits_within(max(interval_s, _REST * took_s)):
                break
            began_at, steps = time.monotonic(), live.steps
            live = reader.look()
            took_s = time.monotonic() - began_at
            stepped_at = stepped_at if live.steps == steps else began_at
    return live


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bool]]:
    """Read single keys, and give a function that waits some seconds and says if q was pressed."""
    if os.name != "posix" or not (sys.stdin and sys.stdin.isatty()):
        yield lambda seconds: bool(time.sleep(seconds))  # type: ignore[func-returns-value]
        return
    import termios  # which Windows lacks
    import tty

    def quits_within(seconds: float) -> bool:
        has_key = select.select([sys.stdin], [], [], seconds)[0]
        return bool(has_key) and b"q" in (os.read(sys.stdin.fileno(), 64) or b"q").lower()

    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield quits_within
    finally:
        with contextlib.suppress(termios.error):  # the terminal has gone
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)
