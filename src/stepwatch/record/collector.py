"""The collector, which takes what the C core has logged and hands it to each recording."""

import builtins
import functools
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stepwatch.record import facts, faults, identity
from stepwatch.record.collector_thread import CollectorThread
from stepwatch.record.device.timer import DeviceTimer
from stepwatch.record.lifecycle.frozen_stacks import FrozenStackDumper
from stepwatch.record.lifecycle.watchdog import Watchdog
from stepwatch.record.memory.resources import ResourceSampler
from stepwatch.record.native.core import core
from stepwatch.record.native.events import Event
from stepwatch.record.native.signals import signals
from stepwatch.record.python_profilers import PythonProfilers
from stepwatch.record.recording import Recording
from stepwatch.record.spans.span import MAX_NAMES, OVERFLOW_NAME
from stepwatch.record.steps.timeline import LoopPosition
from stepwatch.store.frozen import frozen_file, header
from stepwatch.store.records import (
    DeviceSlices,
    End,
    Outcome,
    ResourceReading,
    SpanTotals,
    Stage,
    storable,
)
from stepwatch.system.errors import may_pass
from stepwatch.system.unpatched import getpid, thread

_RESOURCE_INTERVAL_NS = 100_000_000  # at every tick, unless a full log makes them come faster
_JOB_TIMEOUT_S = 15.0  # the script's wait for the collector, so that a stuck one can't hang it
_FULL_LOG_TIMEOUT_S = 5.0  # a loop's wait for room in the log, after which events are dropped
_NEAR_A_LIMIT, _NEARER = 0.5, 2 / 3  # of its size that is left, and of that at the last write


class Collector:
    """Gathers events, spans, samples and resources for all of a process's recordings.

    There is one while anything records. Its thread starts at the first span or event, or earlier
    in a script that may have none.
    """

    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self._device_timer: DeviceTimer | None = None
        self._background = CollectorThread(
            self._tick, self._read_resources, self._finish_interrupted
        )
        self._has_failed = self._samples_resources = self._may_sample = False
        self._resources: ResourceSampler | None = None
        self._sampled_ns, self._open = 0, builtins.open
        self._least_free = float("inf")
        self.on_reading: Callable[[ResourceReading, int, LoopPosition | None], None] | None = None
        self._notes: list[str] = []
        self._training_thread_id: int | None = None
        self._profilers = PythonProfilers(self._notes.append)
        self._watchdog, self._frozen_stacks = Watchdog(core.now_ns()), FrozenStackDumper()

        facts.take()
        faults.listen(self._notes.append)
        signals.take_seen()
        core.span_cache.clear()
        core.set_hook("on_wake", self.wake)
        core.set_hook("on_full", self._wait_for_room)
        core.start()

    @property
    def profiles_functions(self) -> bool:
        return self._profilers.has_functions

    def before_fork(self) -> None:
        """Sample less often, since after each fork our threads pay to copy the pages they write."""
        self._profilers.count_fork()
        self._background.slow_down()

    def time_device(self) -> None:
        """Start timing the GPU, if one comes into use. Call this once torch is imported."""
        self._device_timer = DeviceTimer()
        self._device_timer.start()

    def add(self, recording: Recording) -> None:
        def add() -> None:
            self._collect()
            self.recordings.append(recording)
            self._sampled_ns = 0

        self._background.do(add, _JOB_TIMEOUT_S)
        self._apply_settings()
        if not recording.inherited:
            self._background.start()  # it has a launch to end, even with no event

    def change_stage(self, stage: Stage) -> None:
        def change() -> None:
            self._collect()
            self._sample_resources(stage.time_ns)
            for recording in self._open_recordings():
                recording.add_stage(stage)

        self._background.do(change, _JOB_TIMEOUT_S)

    def catch_up(self) -> None:
        self._background.do(self._collect, _JOB_TIMEOUT_S)

    def write_now(self) -> None:
        self._watchdog.excuse(thread.get_ident(), core.now_ns())
        self._background.do(lambda: self._tick(everything=True), _JOB_TIMEOUT_S)

    def write_soon(self) -> None:
        """Have all that is known written without waiting for that, since a kill may be near."""
        for recording in self.recordings:
            recording.write_at_next_tick()
        self._background.hurry()

    def write_before_exec(self) -> None:
        """Write everything, with an end, though the `exec` may yet fail."""

        def write() -> None:
            self._tick()
            for recording in self._open_recordings():
                recording.add_record(End(core.now_ns(), "complete"))
            self._tick(everything=True)

        self._background.do(write, _JOB_TIMEOUT_S)

    def finish(self, ending: list[Recording], outcome: Outcome, *, even_if_empty: bool) -> None:
        with faults.contained("device timing"):
            if self._device_timer:
                self._device_timer.read_finished()
        now_ns = self._stop_before(ending)
        self._background.do(
            lambda: self._finish(ending, outcome, now_ns, even_if_empty), _JOB_TIMEOUT_S
        )
        self._apply_settings()

    def close(self) -> None:
        self._stop_before(self.recordings)
        self._background.stop()
        core.set_hook("on_wake", None)
        core.set_hook("on_full", None)
        faults.listen(None)

    def _stop_before(self, ending: list[Recording]) -> int:
        if set(self.recordings) <= set(ending):
            core.stop()
            timer = self._device_timer
            stop_timer = timer.stop if timer else int
            for stop in (stop_timer, self._profilers.stop, self._frozen_stacks.close):
                with faults.contained("a part of recording"):
                    stop()
        return core.now_ns()

    def _apply_settings(self) -> None:
        self._profilers.fit(self.recordings, may_sample=self._may_sample)

    @faults.guarded("starting to record")
    def sample_from_now(self) -> None:
        """Sample this thread before any event, so that a run with no step has something to show."""
        for recording in self.recordings:
            recording.sampled_since_ns = recording.sampled_since_ns or core.now_ns()
        core.mark_for(core.thread_number(), Event.WAKE, 0)
        self._may_sample = True
        self._apply_settings()
        self._background.start()

    @faults.guarded("starting to record")
    def wake(self) -> None:
        """Start sampling and collecting. The core calls this at the first span or event."""
        self._samples_resources = not any(each.worker for each in self.recordings)
        self._training_thread_id = thread.get_native_id()
        self._watchdog.start_ns, self._may_sample = core.now_ns(), True
        self._profilers.begin_again()
        self._apply_settings()
        self._background.start(hurry=True)

    @faults.guarded("waiting for room")
    def _wait_for_room(self) -> None:
        """Hold the script until the log is emptied, which only a loop of microseconds needs."""
        if not (
            self._background.is_current or self._background.do(self._tick, _FULL_LOG_TIMEOUT_S)
        ):
            core.set_hook("on_full", None)

    # The rest runs in the background.

    def _finish_interrupted(self) -> None:
        ending = list(self.recordings)
        self._finish(ending, "interrupted", self._stop_before(ending), even_if_empty=False)

    def _finish(
        self, ending: list[Recording], outcome: Outcome, now_ns: int, even_if_empty: bool
    ) -> None:
        self._collect()
        self._sample_resources(now_ns)
        for recording in ending:
            if recording in self.recordings:
                self.recordings.remove(recording)
                with faults.contained("recording"):
                    recording.finish(now_ns, outcome, even_if_empty=even_if_empty)

    def _read_resources(self) -> None:
        core.make_way()
        self._sample_resources(now_ns := core.now_ns())
        for recording in self._open_recordings():
            recording.keep_resources(now_ns)

    def _tick(self, *, everything: bool = False) -> None:
        if not self.recordings:  # the core's events may be the next collector's by now
            return
        self._collect()
        core.make_way()
        if self._device_timer and core.is_recording():
            self._device_timer.look_again()
        now_ns = core.now_ns()
        if now_ns - self._sampled_ns >= _RESOURCE_INTERVAL_NS:
            self._sample_resources(now_ns)
        core.make_way()
        with self._stopping_on_error():
            ident = self._watch(now_ns)
            for recording in self._open_recordings():
                core.make_way()
                recording.flush(now_ns, everything=everything)
            if ident:
                self._postpone_stack_dump(ident)

    def _watch(self, now_ns: int) -> int | None:
        """Look for a hang, and return the training thread, if there is one."""
        recordings = self._open_recordings()
        position = recordings[0].position() if recordings else None
        if not position or identity.is_loader_worker() or not core.is_recording():
            return None
        ident = next(
            (x for x, tag in core.thread_tags().items() if tag[0] == position.thread), None
        )
        if stall := self._watchdog.look(now_ns, position, ident):
            for recording in recordings:
                recording.add_record(stall)
        return ident

    def _postpone_stack_dump(self, ident: int) -> None:
        if rank := identity.rank_and_world_size():
            self._frozen_stacks.postpone(self._watchdog.limit_ns / 1e9)
            for recording in self._open_recordings()[:1]:
                path = frozen_file(recording.launch_file.parent, rank[0], getpid())
                prepare = functools.partial(self._frozen_stacks.prepare, path, header(ident))
                recording.in_folder("watching for hangs", prepare)

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._has_failed = True
            core.stop()
            faults.report("recording", error)

    def _open_recordings(self) -> list[Recording]:
        return [recording for recording in self.recordings if recording.is_open]

    def _collect(self) -> None:
        for recording in self.recordings:
            recording.collected_ns = core.now_ns()
        with self._stopping_on_error():
            # Events are drained just after the samples are taken, and before those are read. A
            # sample that came apart from the events around it would get another moment's phase.
            core.make_way()
            drain = functools.cache(core.drain_events)
            samples = self._profilers.take_samples(
                drain, only_trains=self._only_trains_on_the_cpu()
            )
            core.make_way()
            events, lost = drain()
            if lost:
                self._notes.append("Events came too fast to keep, so some steps are missing.")
            spans = [SpanTotals(storable(row[0]), *row[1:]) for row in core.drain_spans()]
            calls = core.drain_calls(min((x.calls.shortest_ns for x in self.recordings), default=0))
            if any(span.name == OVERFLOW_NAME for span in spans):
                self._notes.append(f"Span names after the first {MAX_NAMES:,} are {OVERFLOW_NAME}.")
            others = [*facts.take(), *filter(None, [self._take_device_slices()])]
            profiles = self._profilers.take_call_counts()
            core.make_way()
            for index, recording in enumerate(self._open_recordings()):
                if not self._has_failed:  # each gives the samples phases by its own rules
                    recording.add_events(events, [x.copy() for x in samples] if index else samples)
                recording.add_spans(spans, calls)
                recording.add_profiles(profiles)
                for record in others:
                    recording.add_record(record)
        signal_number = signals.take_seen()
        # Those from installing the hooks wait for the first recording.
        notes = [self._notes.pop(0) for _ in range(len(self._notes) if self.recordings else 0)]
        for recording in self.recordings:
            if signal_number:
                recording.add_signal(signal_number)
            for note in notes:
                recording.add_note(note)

    def _only_trains_on_the_cpu(self) -> bool:
        """Whether samples only have to divide single phases, and no evaluation or GPU's idling."""
        positions = filter(None, (each.position() for each in self.recordings))
        has_device = self._device_timer and self._device_timer.accelerator
        return not (has_device or any(each.is_evaluating for each in positions))

    def _take_device_slices(self) -> DeviceSlices | None:
        if (timer := self._device_timer) and (packed := timer.take_slices()):
            return DeviceSlices(timer.thread, packed)
        return None

    def _sample_resources(self, now_ns: int) -> None:
        # psutil would use up a mock that the script has put there for a while.
        if not self._samples_resources or builtins.open not in (self._open, io.open):
            return
        self._sampled_ns, self._samples_resources = now_ns, False
        with faults.contained("resource sampling"):
            timer = self._device_timer
            try:
                self._resources = self._resources or ResourceSampler(self._training_thread_id)
                sample = self._resources.sample(now_ns, timer.accelerator if timer else None)
            except OSError as error:
                if not may_pass(error):
                    raise
            else:
                for recording in self.recordings:
                    recording.add_resources(sample)
                self._follow_memory(sample, self._resources.held_bytes)
            self._samples_resources = True

    def _follow_memory(self, reading: ResourceReading, held_bytes: int) -> None:
        if self.on_reading:
            position = self.recordings[0].position() if self.recordings else None
            self.on_reading(reading, held_bytes, position)
        # Each time a third less is left, so that a full machine makes few writes.
        limit = reading.limit
        near_bytes = min(self._least_free, _NEAR_A_LIMIT * limit.size_bytes) if limit else 0
        if limit and limit.free_bytes < _NEARER * near_bytes:
            self._least_free = limit.free_bytes
            self.write_soon()
