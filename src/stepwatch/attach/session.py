"""All that is switched on while this process records: the hooks and the collector."""

import gc
import os
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from stepwatch.attach import distributed_hooks, exits, settings_hooks, torch_hooks, trainers
from stepwatch.attach.environment import ChildEnvironment, inherited_launch_files
from stepwatch.attach.patches import Patches
from stepwatch.record import faults, identity
from stepwatch.record.collector import Collector
from stepwatch.record.live_totals import Meter
from stepwatch.record.recording import Recording
from stepwatch.record.sampler import hiding_our_interval
from stepwatch.record.threads import with_usual_thresholds
from stepwatch.store.folder import read_launch
from stepwatch.store.records import Launch, Outcome, Settings
from stepwatch.windows.plans import Scheduled
from stepwatch.windows.switchboard import Line, Switchboard

if TYPE_CHECKING:
    from stepwatch.windows.delivery import Handler


class _Session:
    """Runs can overlap, as when a script with its own `profile()` is under `stepwatch run`."""

    def __init__(self) -> None:
        self.collector = Collector()
        self.windows = Switchboard()
        self._environment = ChildEnvironment()
        self._patches = Patches()

    def install(self) -> None:
        with faults.contained("saving at exit"):
            exits.install(self._patches, self._finish_all, write_now)
        # First, so that these wrappers lie inside the others, and their times inside the phases.
        settings_hooks.install(self._patches, lambda meter: self.collector.start_as_worker(meter))
        torch_hooks.install(self._patches)
        distributed_hooks.install(self._patches)
        trainers.install(self._patches, lambda stage: self.collector.change_stage(stage))
        self._patches.wrap(sys, "getswitchinterval", hiding_our_interval)
        for name in ("get_threshold", "set_threshold"):
            self._patches.wrap_everywhere(gc, name, with_usual_thresholds)
        self._patches.after_import("torch", self._device_timing)
        self._patches.after_import("torch", self.windows.watch_torch)

    def _device_timing(self, patches: Patches, torch: ModuleType) -> None:
        self.collector.time_device()

    def add(
        self,
        recording: Recording,
        scheduled: Scheduled | None = None,
        handler: "Handler | None" = None,
    ) -> Line:
        self.collector.add(recording)
        self.update_environment()
        return self.windows.add(recording, scheduled, handler)

    def finish(self, ending: list[Recording], outcome: Outcome, *, even_if_empty: bool) -> None:
        try:
            self.windows.finish(ending)
        finally:
            self.collector.finish(ending, outcome, even_if_empty=even_if_empty)

    def update_environment(self) -> None:
        self._environment.update([str(each.launch_file) for each in self.collector.recordings])

    def close(self) -> None:
        for close in (self.windows.close, self.collector.close, self._patches.undo):
            with faults.contained("a part of recording"):
                close()

    @faults.guarded("saving at exit")
    def _finish_all(self, outcome: Outcome) -> None:
        # A script that used torch and took no step leaves a file, for the report to say so.
        even_if_empty = "torch" in sys.modules and not identity.is_helper()
        self.finish(list(self.collector.recordings), outcome, even_if_empty=even_if_empty)

    def restart_after_fork(self) -> None:
        """Threads and their locks did not come along, and what was logged is the parent's."""
        inherited = [each for each in self.collector.recordings if each.is_open]
        self.collector.close()
        self.windows.restart_after_fork()
        self.collector = Collector()
        for each in inherited:
            self.collector.add(recording := Recording(each.launch_file, each.settings))
            self.windows.add(recording)
        if not inherited:
            self.collector.close()
        elif "torch" in sys.modules:
            self.collector.time_device()


_session: _Session | None = None


def begin(
    launch_file: Path,
    launch: Launch,
    scheduled: Scheduled | None,
    handler: "Handler | None",
) -> Line:
    """Record into a run that this process has started."""
    session = _ensure_session()
    for other in session.collector.recordings:
        if not other.inherited:
            faults.warn(f"an earlier profiler is still recording into {other.launch_file.parent}.")
    return session.add(
        Recording(launch_file, launch.settings, own_launch=launch), scheduled, handler
    )


def end(launch_file: Path, outcome: Outcome) -> None:
    global _session
    session = _session
    if not session:
        return
    try:
        ending = [each for each in session.collector.recordings if each.launch_file == launch_file]
        session.finish(ending, outcome, even_if_empty=False)
    finally:
        session.update_environment()
        if not session.collector.recordings:
            _session = None
            session.close()


@faults.guarded("writing on request")
def write_now() -> None:
    if _session:
        _session.collector.write_now()


def meter_for(launch_file: Path) -> Meter:
    """Of a run that this process records into."""
    collector = _ensure_session().collector
    own = next(each for each in collector.recordings if each.launch_file == launch_file)
    return Meter(own.totals, collector.catch_up)


def join_inherited_runs() -> None:
    """Record into the runs that this process was started under."""
    with faults.contained("recording"):
        shims = [getattr(finder, "stepwatch_started_s", None) for finder in sys.meta_path]
        age_s = time.monotonic() - min(filter(None, shims), default=time.monotonic())
        for launch_file in map(Path, inherited_launch_files()):
            launch = read_launch(launch_file)
            settings = launch.settings if launch else Settings()
            _ensure_session().add(Recording(launch_file, settings, age_s=age_s))


def _ensure_session() -> _Session:
    global _session
    if _session and not _session.collector.recordings:
        _session.close()
        _session = None
    if not _session:
        _session = _Session()
        _session.install()
    return _session


@faults.guarded("preparing windows for forks")
def _before_fork() -> None:
    if _session:
        _session.windows.before_fork()


def _after_fork() -> None:
    if _session:
        with faults.contained("recording in a forked process"):
            _session.restart_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
