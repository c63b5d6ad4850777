"""Records each call of a Lightning or transformers Trainer, on every rank, into one run folder."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepwatch.api.options import parse_schedule
from stepwatch.api.profiler import Profiler, print_report, script_label
from stepwatch.api.run import load
from stepwatch.record import faults
from stepwatch.record.identity import attempt, is_rank_0
from stepwatch.record.lifecycle.environment import is_disabled
from stepwatch.store import folder

if TYPE_CHECKING:
    from stepwatch.api.reports import Report
    from stepwatch.record.steps.live_totals import Meter

_RANK_0_S = 20  # the wait for rank 0's choice of folder, since that rank may not be recording
_agreements = itertools.count()


class TrainerRecorder:
    """The profiler behind the Lightning and transformers adapters, started for each call.

    The folder is chosen here, so that it is known to a parent whose ranks are spawned.
    """

    def __init__(
        self, out: str | os.PathLike[str] | None, quiet: bool, options: dict[str, Any]
    ) -> None:
        if isinstance(options.get("schedule"), str):
            options = options | {"schedule": parse_schedule(options["schedule"])}
        self.profiler = Profiler(quiet=True, **options)
        self.profiler._choose_windows()
        self._quiet, self._job = quiet, os.urandom(8).hex()
        name = f"{folder.default_name(script_label())}_{self._job[:4]}"
        self.out = folder.local_folder(
            Path(folder.DEFAULT_PARENT, name) if out is None else out
        ).absolute()
        self._wanted = self.out
        self._move_if_in_use()

    @property
    def is_running(self) -> bool:
        return self.profiler._is_running

    def begin(self) -> None:
        if self.is_running:
            self.profiler.stop()
        if not is_disabled():
            self._move_if_in_use()
            with faults.contained("sharing one folder among ranks"):
                self._agree_with_rank_0()
            if self.out != self._wanted and is_rank_0():
                faults.warn(
                    f"{self._wanted} already holds a run, so this one goes into {self.out}."
                )
        self._wanted = self.out
        self.profiler._start_in(self.out, self._job)

    def end(self, stage: str | None, error: BaseException | None) -> None:
        if not self.is_running:
            return
        self.profiler._stop(error)
        if not self._quiet and not is_disabled() and is_rank_0():
            with faults.contained("the report"):
                print_report(self.out, lambda: self.report(stage))

    @contextlib.contextmanager
    def recording(self, stage: str) -> Iterator[None]:
        self.begin()
        try:
            yield
        except BaseException as error:
            self.end(stage, error)
            raise
        self.end(stage, None)

    def report(self, stage: str | None) -> "Report":
        if self.is_running or is_disabled():
            return self.profiler.report(stage)
        if not (self.out.is_dir() and folder.holds_run(self.out)):
            raise ValueError("nothing was recorded: no trainer has run with this profiler")
        return load(self.out).report(stage)

    def meter(self) -> "Meter | None":
        from stepwatch.instrument import session  # the recorder, which only a start loads

        launch_file = self.profiler._launch_file
        return session.meter_for(launch_file) if launch_file else None

    def _move_if_in_use(self) -> None:
        """Go on to `NAME-2` if the folder holds a run, so that a second job does not fail."""
        others = (Path(f"{self._wanted}-{number}") for number in itertools.count(2))
        with contextlib.suppress(OSError):  # which claiming it will explain
            while not attempt() and not folder.is_free_for(self.out, self._job):
                self.out = next(others)

    def _agree_with_rank_0(self) -> None:
        """Take rank 0's folder, through the process group's store, which needs no collective."""
        distributed = sys.modules.get("torch.distributed")
        if not (distributed and distributed.is_available() and distributed.is_initialized()):
            return
        store = distributed.distributed_c10d._get_default_store()
        key = f"stepwatch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_agreements)}"
        if is_rank_0():
            store.set(key, self._job.encode() + b":" + os.fsencode(self.out))
            return
        store.wait([key], timedelta(seconds=_RANK_0_S))
        job, _, out = store.get(key).partition(b":")
        self._job, self.out = job.decode(), Path(os.fsdecode(out))
