"""Takes what the core has logged, on a background thread, and hands it to each recording."""

import _thread
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stepwatch.record import faults, identity
from stepwatch.record.core import core
from stepwatch.record.device_timer import DeviceTimer
from stepwatch.record.recording import Recording
from stepwatch.record.resources import ResourceSampler
from stepwatch.record.signals import signals
from stepwatch.record.spans import MAX_NAMES, OVERFLOW_NAME
from stepwatch.record.threads import start_thread
from stepwatch.record.uncompiled import uncompiled
from stepwatch.store.records import DeviceRows, Outcome, SpanTotals, storable

_TICK_S = 0.5
_RESOURCE_INTERVAL_NS = 950_000_000
_LOCK_TIMEOUT_S = 5.0
_FULL_LOG_TIMEOUT_S = 1.0


class Collector:
    """There is one while anything records. Its thread starts at the first span or event."""

    def __init__(self, on_fatal_signal: Callable[[], None]) -> None:
        self.recordings: list[Recording] = []
        self.device_timer: DeviceTimer | None = None
        self._on_fatal_signal = on_fatal_signal
        self._lock = threading.Lock()
        self._requests: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()
        self._thread_id: int | None = None
        self._has_failed = False
        self._resources: ResourceSampler | None = None
        self._sampled_ns = 0
        self._notes: list[str] = []

        faults.listen(self._notes.append)
        core.span_cache.clear()
        core.set_hook("on_wake", self._wake)
        core.set_hook("on_full", self._wait_for_room)
        core.start()

    def time_device(self) -> None:
        """Call once torch is imported."""
        self.device_timer = DeviceTimer()
        self.device_timer.start()

    def add(self, launch_file: Path, started_ns: int, *, inherited: bool) -> Recording:
        with self._exclusive():
            self._collect()
            recording = Recording(launch_file, started_ns, core.now_ns(), inherited)
            self.recordings.append(recording)
            self._sampled_ns = 0
        return recording

    def finish(self, ending: list[Recording], outcome: Outcome, *, even_if_empty: bool) -> None:
        if self.device_timer:
            self.device_timer.read_finished()
        if set(self.recordings) <= set(ending):
            self.close()
        now_ns = core.now_ns()
        with self._exclusive() as is_safe:
            ending = [recording for recording in self.recordings if recording in ending]
            if is_safe:
                self._collect()
                self._sample_resources(now_ns)
            for recording in ending:
                self.recordings.remove(recording)
                with faults.contained("recording"):
                    ended = "interrupted" if recording.was_signalled else outcome
                    if is_safe:
                        recording.finish(now_ns, ended, even_if_empty=even_if_empty)

    def write_now(self) -> None:
        with self._exclusive() as is_safe:
            if is_safe:
                self._tick(everything=True)

    def close(self) -> None:
        core.stop()
        core.set_hook("on_wake", None)
        core.set_hook("on_full", None)
        if self.device_timer:
            self.device_timer.stop()
        self._requests.put(None)

    @contextmanager
    def _exclusive(self) -> Iterator[bool]:
        # With a time-out, since a signal handler that exits can interrupt the lock's holder.
        acquired = self._lock.acquire(timeout=_LOCK_TIMEOUT_S)
        try:
            yield acquired
        finally:
            if acquired:
                self._lock.release()

    @uncompiled
    def _wake(self) -> None:
        if not start_thread(self._run):
            core.set_hook("on_full", None)
            self._notes.append("No thread could be started, so nothing was saved before the end.")

    @uncompiled
    def _wait_for_room(self) -> None:
        """Only a loop of a few microseconds a step outruns the collector. Nothing is dropped."""
        if _thread.get_ident() != self._thread_id:
            collected = threading.Event()
            self._requests.put(collected)
            if not collected.wait(_FULL_LOG_TIMEOUT_S):
                core.set_hook("on_full", None)

    def _run(self) -> None:
        self._thread_id = _thread.get_ident()
        if not identity.is_loader_worker():
            with faults.contained("resource sampling"):
                self._resources = ResourceSampler()
        waiter: threading.Event | None = threading.Event()
        while waiter:
            if signals.is_dying():
                self._on_fatal_signal()
            with self._lock:
                self._tick()
            waiter.set()
            try:
                waiter = self._requests.get(timeout=_TICK_S)
            except queue.Empty:
                continue

    def _tick(self, *, everything: bool = False) -> None:
        if not self.recordings:
            return
        self._collect()
        now_ns = core.now_ns()
        if now_ns - self._sampled_ns >= _RESOURCE_INTERVAL_NS:
            self._sample_resources(now_ns)
        with self._stopping_on_error():
            for recording in self._open_recordings():
                recording.flush(now_ns, everything=everything)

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
        recordings = self._open_recordings()
        with self._stopping_on_error():
            events, lost = core.drain_events()
            if lost:
                self._notes.append("Events came too fast to keep, so some steps are missing.")
            spans = [SpanTotals(storable(row[0]), *row[1:]) for row in core.drain_spans()]
            if any(span.name == OVERFLOW_NAME for span in spans):
                self._notes.append(f"Span names after the first {MAX_NAMES:,} are {OVERFLOW_NAME}.")
            device_rows = self._take_device_rows()
            for recording in recordings:
                if events and not self._has_failed:
                    recording.add_events(events)
                recording.add_spans(spans)
                if device_rows:
                    recording.add_record(device_rows)
        signal_number = signals.take_seen()
        notes = [self._notes.pop(0) for _ in range(len(self._notes))]
        for recording in self.recordings:
            if signal_number:
                recording.add_signal(signal_number)
            for note in notes:
                recording.add_note(note)

    def _take_device_rows(self) -> DeviceRows | None:
        timer = self.device_timer
        if not (timer and timer.timed):
            return None
        packed = b"".join([timer.timed.popleft().pack() for _ in range(len(timer.timed))])
        return DeviceRows(timer.thread, timer.steps_seen, packed)

    def _sample_resources(self, now_ns: int) -> None:
        self._sampled_ns = now_ns
        sampler, self._resources = self._resources, None
        if sampler:
            with faults.contained("resource sampling"):
                timer = self.device_timer
                sample = sampler.sample(now_ns, timer.accelerator if timer else None)
                for recording in self.recordings:
                    recording.add_resources(sample)
                self._resources = sampler
