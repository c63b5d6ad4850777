"""`stepwatch capture`, which asks a live run for a window through files in its folder."""

import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click

from stepwatch.analysis.run.discovery import find_ranks
from stepwatch.analysis.run.status import run_status
from stepwatch.analysis.trace.totals import total_of
from stepwatch.loading.folders import local_run_folder
from stepwatch.loading.windows import report_on_windows
from stepwatch.render.json import as_json
from stepwatch.render.terminal.traces import trace_text
from stepwatch.store import requests
from stepwatch.store.folder import WINDOWS_FOLDER
from stepwatch.store.reader import read_run
from stepwatch.store.requests import Reply, Request
from stepwatch.system.errors import InputError
from stepwatch.system.locations import is_url
from stepwatch.system.stderr import say
from stepwatch.system.units import counted, duration

_POLL_S = 0.1  # between looks for replies, which are cheap
_FIRST_STATUS_S = 1.0  # at least, between reads of the whole run to see whether it has ended
_STATUS_REST = 10  # times as long as such a read took, so that a long run does not cost a core
_OTHER_RANKS_S = 10.0  # the wait for the other ranks, once one has answered
_LEAD_S = 2.5  # in which every rank reads the step that was agreed
_LEAD_STEPS = 2  # on top of that, for steps so slow that none would end in that time
_CLOCK_SLACK_S = 600  # a request outlives its timeout by this, since the run's clock may be ahead
_MAX_TIMEOUT_S = 1e9  # so that a timeout of inf still gives a time that can be stored


@click.command()
@click.argument("run")
@click.option("--steps", type=click.IntRange(1), default=3, metavar="N", help="Default: 3.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=600,
    metavar="SECONDS",
    help="How long to wait for the window. Default: 600.",
)
@click.option("--json", "use_json", is_flag=True, help="Print one JSON object instead.")
def capture(run: str, steps: int, timeout: float, use_json: bool) -> None:
    """Have a live run take a window of operators, at the same steps on all ranks."""
    if is_url(run):
        raise InputError("a run can't be reached through a URL. Give its local folder")
    folder, name = local_run_folder(run), os.urandom(4).hex()
    try:
        replies = _CaptureRequest(run, folder, name, timeout).carry_out(steps)
    finally:
        requests.withdraw(folder, name)
    failures = {
        f"rank {x.rank} took no window, since {x.detail}" for x in replies if x.state == "failed"
    }
    paths = [folder / WINDOWS_FOLDER / Path(x.detail).name for x in replies if x.state == "saved"]
    if not paths:
        raise InputError(min(failures))
    notes = [f"R{each[1:]}." for each in sorted(failures)]
    report = report_on_windows(paths, notes)
    if use_json:
        click.echo(as_json(report))
    else:
        click.echo(trace_text(report, total_of(report.traces), sys.stdout))


class _CaptureRequest:
    """One request to a run: it asks where each rank is, names a step, and awaits the windows."""

    def __init__(self, shown: str, folder: Path, name: str, timeout_s: float) -> None:
        self._shown, self._folder, self._name, self._timeout_s = shown, folder, name, timeout_s
        self._deadline = time.monotonic() + timeout_s
        self._status_every_s = _FIRST_STATUS_S

    def carry_out(self, steps: int) -> list[Reply]:
        if (status := self._status()) != "running":
            raise InputError(
                f"{self._shown} has ended ({status}), so it can't take a window. "
                "To take one in a new run, use `stepwatch run --operators`"
            )
        expires_at = time.time() + min(self._timeout_s, _MAX_TIMEOUT_S) + _CLOCK_SLACK_S
        self._send(Request(steps, expires_at))
        self._wait(bool, "it has not finished a training step, or it has stopped answering")
        patience = time.monotonic() + _OTHER_RANKS_S
        ready = self._wait(lambda x: len(x) >= x[0].world_size or time.monotonic() > patience, "")
        if len(ready) < ready[0].world_size:
            say(f"warning: only {len(ready):,} of {ready[0].world_size:,} ranks have answered.")
        if ready[0].world_size > 1:
            at_step = max(x.step + math.ceil(x.steps_per_s * _LEAD_S) for x in ready)
            self._send(Request(steps, expires_at, at_step + _LEAD_STEPS))
        say(f"waiting for {counted(steps, 'step')} of {counted(len(ready), 'rank')}.")
        return self._wait(
            lambda replies: bool(replies) and all(each.state != "ready" for each in replies),
            "its steps are slow, or it is not training just now",
        )

    def _send(self, request: Request) -> None:
        try:
            requests.write(requests.request_file(self._folder, self._name), request)
        except OSError as error:
            raise InputError(
                f"can't write the request into {self._shown}: {error.strerror}"
            ) from None

    def _wait(self, is_enough: Callable[[list[Reply]], bool], why_slow: str) -> list[Reply]:
        status, status_due = "running", time.monotonic() + self._status_every_s
        while not is_enough(replies := requests.read_replies(self._folder, self._name)):
            if status != "running":
                raise InputError(
                    f"{self._shown} has ended ({status}) before it could take the window"
                )
            if time.monotonic() > self._deadline:
                raise InputError(
                    f"{self._shown} gave no window in {duration(self._timeout_s)}: "
                    f"{why_slow or 'not all ranks have answered'}. Try a longer --timeout"
                )
            time.sleep(_POLL_S)
            if time.monotonic() > status_due:
                status, status_due = self._status(), time.monotonic() + self._status_every_s
        return replies

    def _status(self) -> str:
        """Read the run's status. A long run takes long to read, and is then read less often."""
        started = time.monotonic()
        run = read_run(self._folder)
        status = run_status(run, find_ranks(run.processes).trainers or run.processes[:1])
        self._status_every_s = max(_FIRST_STATUS_S, _STATUS_REST * (time.monotonic() - started))
        return status
