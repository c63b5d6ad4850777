"""Recording from inside a script or a notebook."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepwatch._errors import InputError
from stepwatch._run import load
from stepwatch._stderr import write_stderr
from stepwatch.attach.environment import is_disabled
from stepwatch.record.sources import step

if TYPE_CHECKING:
    from stepwatch._report import Report


class Profiler:
    """Records between `start()` and `stop()`, or within `with`. Made by `profile()`.

    A copy, pickled or not, has the settings and can mark steps and report. It is not running.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        quiet: bool = False,
        sample_rate: float | None = None,
        functions: str | Iterable[str] = (),
    ) -> None:
        from stepwatch.record.settings import check_settings

        self._settings = check_settings(sample_rate, functions)
        self._requested_out = None if out is None else os.fspath(out)
        self._quiet = quiet
        self._launch_file: Path | None = None
        self._prints = False
        self._earlier_error_id = 0
        self._running_in: int | None = None  # the process's id

    @property
    def out(self) -> Path | None:
        """The run folder, once recording has started."""
        return self._launch_file.parent if self._launch_file else None

    def start(self) -> Profiler:
        if self._running_in is not None:
            raise ValueError("this profiler has already started: call stop() before start()")
        if not is_disabled():
            self._begin()
        self._running_in, self._earlier_error_id = os.getpid(), id(sys.exc_info()[1])
        return self

    def stop(self) -> None:
        error = sys.exc_info()[1]  # as in a `finally` block
        self._stop(None if id(error) == self._earlier_error_id else error)

    def step(self) -> None:
        """Mark the end of a step. One call replaces step detection for the whole run."""
        step()

    def report(self) -> Report:
        """The same as `stepwatch.load(profiler.out).report()`."""
        if self.out is None and is_disabled():
            from stepwatch._report import disabled_report

            return disabled_report()
        if self.out is None:
            raise ValueError("nothing was recorded: start() was never called")
        if self._running_in is not None:
            from stepwatch.attach import session

            session.write_now()
        return load(self.out).report()

    def __enter__(self) -> Profiler:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._running_in is not None:
            self._stop(error)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_running_in": None}

    def _begin(self) -> None:
        from stepwatch.attach import session
        from stepwatch.record.identity import rank_and_world_size
        from stepwatch.record.launch import describe_launch
        from stepwatch.store.folder import claim

        script = next(iter(getattr(sys, "argv", [])), "")
        launch = describe_launch(sys.orig_argv, script, self._settings, in_process=True)
        label, rank = Path(script).stem.strip("-") or "python", rank_and_world_size()
        self._launch_file = claim(self._requested_out, launch, label, rank)
        self._prints = not self._quiet and not (rank and rank[0])
        session.begin(self._launch_file, launch)

    def _stop(self, error: BaseException | None) -> None:
        if self._running_in is None:
            raise ValueError(
                "stop() was called on a profiler that is not running: start() it first"
            )
        started_here, self._running_in = self._running_in == os.getpid(), None
        if self._launch_file is None:
            return
        from stepwatch.attach import exits, session
        from stepwatch.record import faults

        session.end(self._launch_file, exits.outcome_of(error))
        if started_here and self._prints:
            with faults.contained("the report"), contextlib.suppress(InputError):
                from stepwatch.render.terminal import as_text

                write_stderr(as_text(self.report(), sys.stderr) + "\n")


def profile(
    out: str | os.PathLike[str] | None = None,
    *,
    quiet: bool = False,
    sample_rate: float | None = None,
    functions: str | Iterable[str] = (),
) -> Profiler:
    """Record a block: `with stepwatch.profile() as profiler:`.

    `out` is the run folder; the default is a new one under `stepwatch-runs/`. The report is
    printed to stderr at the end, unless `quiet`. `sample_rate` fixes the stack samples a second,
    and 0 takes none. `functions` names the spans to profile exactly, with cProfile.
    """
    return Profiler(out, quiet=quiet, sample_rate=sample_rate, functions=functions)
