"""Starts and stops recording in this process: the hooks, the collector and the windows."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from stepwatch.capture.dispatcher import RunWindows, WindowDispatcher
from stepwatch.capture.schedule import Action
from stepwatch.capture.triggers import ScheduleFollower, ScheduleFunction
from stepwatch.instrument import environments, exits, generation, trainer_stages, transformers
from stepwatch.instrument.lightning import trainer as lightning_trainer
from stepwatch.instrument.patches import AnyFunction, Patches
from stepwatch.instrument.torch import (
    anomaly_mode,
    distributed,
    graph_breaks,
    loader_settings,
    piled_hooks,
    training_loop,
    unused_graphs,
)
from stepwatch.instrument.torch.census.schedule import CensusSchedule
from stepwatch.instrument.torch.memory.watch import MemoryWatch, may_search
from stepwatch.instrument.torch.model_watch import ModelWatch
from stepwatch.instrument.torch.profiler import share_kineto
from stepwatch.instrument.torch.weights import Weights
from stepwatch.instrument.versions import is_too_old
from stepwatch.record import facts, faults, identity
from stepwatch.record.collector import Collector
from stepwatch.record.lifecycle.environment import ChildEnvironment, inherited_launch_files
from stepwatch.record.loader_worker import WorkerMeter
from stepwatch.record.memory.follower import MemoryFollower
from stepwatch.record.memory.host import OomKillCounter
from stepwatch.record.native.core import core
from stepwatch.record.native.events import NO_SIGN_OF_A_LOOP, NOTHING_FOR_A_HELPER, bits
from stepwatch.record.own_time import make_spares
from stepwatch.record.recording import Recording
from stepwatch.record.sampling.data_flow import forget_flows
from stepwatch.record.steps.live_totals import Meter
from stepwatch.record.steps.tokens import fetched_tokens
from stepwatch.store.folder import read_launch
from stepwatch.store.records import (
    EnvironmentSteps,
    Launch,
    Outcome,
    Settings,
    Stage,
    WindowSettings,
)
from stepwatch.system.unpatched import thread

if TYPE_CHECKING:
    from stepwatch.capture.delivery import Handler
    from stepwatch.capture.recorder import Annotator

_NOTHING_TO_RECORD = bits(*NOTHING_FOR_A_HELPER)
# Address space for the last records of a process that has run out of it. So large a block is always
# mapped anew, and takes no memory, since it is never written.
_RESERVE_BYTES = 33 << 20


def _annotator(settings: WindowSettings) -> Callable[[], Annotator]:
    from stepwatch.instrument.torch.module_paths import window_annotator  # most runs have no window

    return window_annotator(settings)


def _with_usual_thresholds(function: AnyFunction) -> AnyFunction:
    """Wrap `gc.get_threshold` or `gc.set_threshold`, to hide our threads' changes of those."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return core.with_usual_thresholds(function, args)

    return call


class _Session:
    """All that is switched on while this process records, which its runs share.

    Runs can overlap, as when a script with its own `profile()` is under `stepwatch run`.
    """

    def __init__(self) -> None:
        self._collector, self._windows = Collector(), WindowDispatcher(_annotator)
        self._forked_ns: int | None = None  # while those two are still the parent's
        self._worker: WorkerMeter | None = None
        self._leaving = thread.RLock()
        self._environment = ChildEnvironment()
        self._patches, self._model_watch = Patches(), ModelWatch()
        self._write_generated: Callable[[], object] = int
        self._weights = Weights(self._begin_model)
        self._census: CensusSchedule | None = None
        self._memory: MemoryWatch | None = None
        self._oom_kills: OomKillCounter | None = None
        self._reserve = b""
        self._has_torch = False

    @property
    def collector(self) -> Collector:
        self._leave_the_parent()
        return self._collector

    @property
    def windows(self) -> WindowDispatcher:
        self._leave_the_parent()
        return self._windows

    def install(self) -> None:
        with faults.contained("saving at exit"):
            exits.install(self._patches, self._finish_all, self._before_exec, self.note_error)
        # First, so that these wrappers lie inside the others, and their times inside the phases.
        loader_settings.install(self._patches, self._become_a_worker)
        training_loop.install(self._patches, self._weights)
        for part in (self._weights, self._model_watch, anomaly_mode, piled_hooks, unused_graphs):
            self._patches.after_import("torch", part.install)
        self._patches.after_import("torch._dynamo", graph_breaks.install)
        environments.install(self._patches)
        self._write_generated = generation.install(self._patches)
        distributed.install(self._patches)
        trainer_stages.install(self._patches, self._change_stage)
        lightning_trainer.install(self._patches)
        transformers.install(self._patches)
        for name in ("get_threshold", "set_threshold"):
            self._patches.wrap_everywhere(gc, name, _with_usual_thresholds)
        self._patches.after_import("torch", self._device_timing)
        self._patches.after_import("torch", self._census_of_the_model)
        self._patches.after_import("torch", self._sharing_the_profiler)
        if identity.may_be_helper():
            core.ignore_until_awake(bits(*NOTHING_FOR_A_HELPER - NO_SIGN_OF_A_LOOP))

    def _begin_model(self) -> None:
        self._write_generated()
        if any(counts := core.get_environment_counts()):
            facts.add(EnvironmentSteps(core.now_ns(), *counts))
        self._model_watch.begin_with_new_model()
        if self._memory:
            self._memory.on_new_model()
        fetched_tokens.begin_again()

    def _change_stage(self, stage: Stage) -> None:
        self._write_generated()
        self.collector.change_stage(stage)

    def _sharing_the_profiler(self, patches: Patches, torch: ModuleType) -> None:
        share_kineto(self.windows.kineto, patches, torch)

    def _census_of_the_model(self, patches: Patches, torch: ModuleType) -> None:
        self._has_torch = True
        if not self.is_idle_fork:
            make_spares()
            self._watch_memory()
            self._plan_census()

    def _device_timing(self, patches: Patches, torch: ModuleType) -> None:
        self.collector.time_device()

    def add(
        self,
        recording: Recording,
        scheduled: ScheduleFollower | None = None,
        handler: Handler | None = None,
    ) -> RunWindows:
        recording.first_step = self._memory.step if self._memory else 0
        self.collector.add(recording)
        forget_flows()
        fetched_tokens.begin_again()
        if not recording.inherited or identity.is_script():
            self.collector.sample_from_now()
        self.update_environment()
        self._watch_memory()
        self._plan_census()
        return self.windows.add(recording, scheduled, handler)

    def _plan_census(self) -> None:
        """One serves all runs that this process records into, unless any of them wants none."""
        self._end_census()
        runs = self._collector.recordings
        if self._has_torch and runs and all(each.settings.census for each in runs):
            self._census = CensusSchedule(self._windows.kineto, self._weights.optimizers)
            self._windows.listeners.append(self._census)
            self._windows.set_alarm()

    def _end_census(self) -> None:
        if self._census:
            self._census.close()
            self._windows.listeners.remove(self._census)
        self._census = None

    def _watch_memory(self) -> None:
        if self._memory or self._worker or not (self._has_torch and self._collector.recordings):
            return
        with faults.contained("watching memory"), contextlib.suppress(OSError):
            self._oom_kills = self._oom_kills or OomKillCounter()
        self._reserve = bytes(_RESERVE_BYTES)
        collector, windows = self._collector, self._windows
        watch = MemoryWatch(self._weights.optimizers, collector.write_soon, windows.set_alarm)
        self._memory, collector.on_reading = watch, watch.on_reading
        windows.listeners.insert(0, watch)  # it takes its wrapper off before a census begins
        windows.set_alarm()

    def _end_memory_watch(self) -> None:
        if self._memory:
            self._memory.close()
            self._windows.listeners.remove(self._memory)
        self._memory = self._collector.on_reading = None

    @faults.guarded("describing the error")
    def note_error(
        self, error: BaseException | None, ending: list[Recording] | None = None
    ) -> None:
        """Only the description is kept, since the script may yet go on and need its memory."""
        if error is None or exits.outcome_of(error) != "failed":
            return
        if identity.is_loader_worker() or (self.is_idle_fork and not identity.is_in_a_group()):
            return
        released_bytes, self._reserve = len(self._reserve), b""
        from stepwatch.instrument import failures  # few runs need it

        kills = self._oom_kills or OomKillCounter()
        failure = failures.describe(error, self._memory, kills, released_bytes)
        for recording in self.collector.recordings if ending is None else ending:
            recording.inbox.append(failure)

    def finish(self, ending: list[Recording], outcome: Outcome, *, even_if_empty: bool) -> None:
        try:
            self._write_generated()
            if self._census:
                self._census.finish()
            self.windows.finish(ending)
        finally:
            self.collector.finish(ending, outcome, even_if_empty=even_if_empty)

    def update_environment(self) -> None:
        self._environment.update([str(each.launch_file) for each in self.collector.recordings])

    def close(self) -> None:
        parts = self._end_census, self._end_memory_watch, self.windows.close, self.collector.close
        for close in (*parts, self._patches.undo):
            with faults.contained("a part of recording"):
                close()

    @faults.guarded("saving at exit")
    def _finish_all(self, outcome: Outcome) -> None:
        if self.is_idle_fork:
            return
        # A script that used torch and took no step leaves a file, for the report to say so.
        even_if_empty = "torch" in sys.modules and not identity.is_helper()
        self.finish(list(self.collector.recordings), outcome, even_if_empty=even_if_empty)

    @faults.guarded("saving at exit")
    def _before_exec(self) -> None:
        if not self.is_idle_fork:
            self.collector.write_before_exec()

    def _become_a_worker(self, worker_id: int, worker_count: int, is_first: bool) -> WorkerMeter:
        self._model_watch.retire()  # its transforms may be modules
        self._end_memory_watch()  # that of a spawned one
        memory = MemoryFollower(lambda: self.collector.write_soon(), may_search, is_worker=True)
        meter = self._worker = WorkerMeter(worker_id, worker_count, is_first, self._wake, memory)
        if meter.is_kept or not self.is_idle_fork:
            meter.is_start_sampled = True
            self._wake()
        meter.keep_once_busy()
        return meter

    # Each page that a fork touches is copied, and most forks are brief and record nothing. So it
    # makes a collector of its own only when it has something for one.

    @property
    def is_idle_fork(self) -> bool:
        return self._forked_ns is not None

    def before_fork(self) -> None:
        if self._census:  # the fork would go on logging for as long as it lives
            self._census.drop()
        self._windows.before_fork()
        self._collector.before_fork()

    def after_fork(self) -> None:
        self._forked_ns, self._worker, self._leaving = core.now_ns(), None, thread.RLock()
        self._end_census()
        self._end_memory_watch()
        facts.take()
        core.start()
        core.watch_edges(0)
        core.ignore_until_awake(_NOTHING_TO_RECORD)
        core.set_hook("on_wake", self._wake)
        # Those would go on recording into the parent's memory.
        if self._windows.is_in_use or self._collector.profiles_functions:
            self._leave_the_parent()

    @faults.guarded("recording in a forked process")
    def _wake(self) -> None:
        for recording in self.collector.recordings:
            recording.worker = self._worker
        if self._collector.recordings:
            self._collector.wake()

    def _leave_the_parent(self) -> None:
        with self._leaving:
            forked_ns, self._forked_ns = self._forked_ns, None
            if forked_ns is not None:
                self._start_anew(forked_ns)

    def _start_anew(self, forked_ns: int) -> None:
        """Give a fork a collector and windows of its own. Threads and locks did not come along."""
        inherited = [each for each in self._collector.recordings if each.is_open]
        own_records, age_s = facts.take(), (core.now_ns() - forked_ns) / 1e9
        self._collector.close()
        self._windows.restart_after_fork()
        self._collector = Collector()
        core.ignore_until_awake(bits(*NOTHING_FOR_A_HELPER - NO_SIGN_OF_A_LOOP))
        forget_flows()
        for each in inherited:
            recording = Recording(each.launch_file, each.settings, age_s=age_s)
            self._collector.add(recording)
            self._windows.add(recording)
        for record in own_records:
            facts.add(record)
        self._watch_memory()
        self._plan_census()
        if not inherited:
            self._collector.close()
        elif "torch" in sys.modules and not is_too_old("torch"):
            self._collector.time_device()


_session: _Session | None = None


def begin(
    launch_file: Path,
    launch: Launch,
    schedule: ScheduleFunction | None,
    first_action: Action | None,
    handler: Handler | None,
) -> RunWindows:
    """Record into a run that this process has started."""
    session = _ensure_session()
    for other in session.collector.recordings:
        if not other.inherited:
            faults.warn(f"an earlier profiler is still recording into {other.launch_file.parent}.")
    scheduled = ScheduleFollower(schedule, first_action) if schedule else None
    return session.add(
        Recording(launch_file, launch.settings, own_launch=launch), scheduled, handler
    )


def end(launch_file: Path, error: BaseException | None) -> None:
    """Stop recording into a run. `error` is the exception that ended it, if one did."""
    global _session
    session = _session
    if not session:
        return
    try:
        ending = [each for each in session.collector.recordings if each.launch_file == launch_file]
        session.note_error(error, ending)
        session.finish(ending, exits.outcome_of(error), even_if_empty=False)
    finally:
        session.update_environment()
        if not session.collector.recordings:
            _session = None
            session.close()


@faults.guarded("writing on request")
def write_now() -> None:
    if _session:
        _session.collector.write_now()


@faults.guarded("recording")
def abandon_stuck_threads() -> None:
    """Stop holding off garbage collection for threads of ours that outlast the last recording."""
    if not _session and core.is_any_at_work():
        core.forget_own_threads()


def meter_for(launch_file: Path) -> Meter:
    """The live figures of a run that this process records into."""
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


@faults.guarded("preparing for forks")
def _before_fork() -> None:
    if _session:
        _session.before_fork()


@faults.guarded("recording in a forked process")
def _after_fork() -> None:
    if _session:
        _session.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
