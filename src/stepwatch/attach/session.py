"""All that is switched on while this process records: the hooks and the collector."""

import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from stepwatch.attach import exits, torch_hooks
from stepwatch.attach.environment import ChildEnvironment, inherited_launch_files
from stepwatch.attach.patches import Patches
from stepwatch.record import faults
from stepwatch.record.collector import Collector
from stepwatch.record.core import core
from stepwatch.record.recording import Recording
from stepwatch.record.signals import signals
from stepwatch.store.records import Outcome

OnEnd = Callable[[Outcome], None]


class _Session:
    """Runs can overlap, as when a script with its own `profile()` is under `stepwatch run`."""

    def __init__(self) -> None:
        self.collector = Collector(self._finish_and_die)
        self.on_end: dict[Recording, OnEnd] = {}
        self._is_fork = False
        self._exit_lock = threading.RLock()
        self._environment = ChildEnvironment()
        self._patches = Patches()
        with faults.contained("saving at exit"):
            exits.install(self._patches, self._finish_all)
        torch_hooks.install(self._patches)
        self._patches.after_import("torch", self._device_timing)

    def _device_timing(self, patches: Patches, torch: ModuleType) -> None:
        self.collector.time_device()

    def add(self, launch_file: Path, started_ns: int, *, inherited: bool) -> Recording:
        recording = self.collector.add(launch_file, started_ns, inherited=inherited)
        self._update_environment()
        return recording

    def remove(self, recording: Recording, outcome: Outcome) -> None:
        with self._exit_lock:
            self._finish([recording], outcome, even_if_empty=not recording.inherited)
        self._update_environment()

    def close(self) -> None:
        self._patches.undo()
        faults.listen(None)

    def _update_environment(self) -> None:
        self._environment.update([str(each.launch_file) for each in self.collector.recordings])

    def _finish(self, recordings: list[Recording], outcome: Outcome, even_if_empty: bool) -> None:
        self.collector.finish(recordings, outcome, even_if_empty=even_if_empty)
        for recording in recordings:
            if on_end := self.on_end.pop(recording, None):
                on_end("interrupted" if recording.was_signalled else outcome)

    def _finish_all(self, outcome: Outcome) -> None:
        # A script that used torch and took no step leaves a file, for the report to say so.
        processes = sys.modules.get("multiprocessing.process")
        is_helper = self._is_fork or (processes and processes.parent_process())
        with faults.contained("saving at exit"), self._exit_lock:
            if recordings := list(self.collector.recordings):
                self._finish(recordings, outcome, "torch" in sys.modules and not is_helper)
        signals.die_if_due()

    def _finish_and_die(self) -> None:
        self._finish_all("interrupted")

    def restart_after_fork(self) -> None:
        """Threads and their locks did not come along, and what was logged is the parent's."""
        inherited = [each.launch_file for each in self.collector.recordings if each.is_open]
        self.collector.close()
        self.collector = Collector(self._finish_and_die)
        self.on_end, self._is_fork, self._exit_lock = {}, True, threading.RLock()
        for launch_file in inherited:
            self.collector.add(launch_file, core.now_ns(), inherited=True)
        if "torch" in sys.modules:
            self.collector.time_device()
        if not inherited:
            self.collector.close()
        exits.watch_signals(self._finish_all)


_session: _Session | None = None


def begin(launch_file: Path, on_end: OnEnd) -> None:
    """Record into a run that this process has started."""
    session = _ensure_session()
    session.on_end[session.add(launch_file, core.now_ns(), inherited=False)] = on_end


def end(launch_file: Path, outcome: Outcome) -> None:
    global _session
    session = _session
    if not session:
        return
    for recording in list(session.collector.recordings):
        if recording.launch_file == launch_file:
            session.remove(recording, outcome)
    if not session.collector.recordings:
        _session = None
        session.close()


def write_now() -> None:
    if _session:
        _session.collector.write_now()


def join_inherited_runs() -> None:
    """Record into the runs that this process was started under."""
    with faults.contained("recording"):
        shims = [getattr(finder, "stepwatch_started_s", None) for finder in sys.meta_path]
        age_s = time.monotonic() - min(filter(None, shims), default=time.monotonic())
        started_ns = core.now_ns() - round(age_s * 1e9)
        for launch_file in inherited_launch_files():
            _ensure_session().add(Path(launch_file), started_ns, inherited=True)


def _ensure_session() -> _Session:
    global _session
    if _session and not _session.collector.recordings:
        _session.close()
        _session = None
    _session = _session or _Session()
    return _session


def _after_fork() -> None:
    if _session:
        with faults.contained("recording in a forked process"):
            _session.restart_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
