"""Marks the edges of phases on the device's stream, and reads each mark once it has been passed.

It runs only for the training thread, never during graph capture, and never waits for the device.
"""

from collections import deque
from typing import Any

from stepwatch.record import faults
from stepwatch.record.accelerator import Accelerator, initialised_check
from stepwatch.record.device.pace import DevicePace
from stepwatch.record.device.slices import Edge, Slicer
from stepwatch.record.native.core import core
from stepwatch.record.native.events import (
    CODE_COUNT,
    IN_BACKWARD,
    OF_ENVIRONMENTS,
    RAISED,
    Event,
    Guide,
    bits,
)
from stepwatch.record.native.uncompiled import uncompiled
from stepwatch.record.steps.counting import counts
from stepwatch.record.steps.definition import TURNS_TO_A_BATCH, UPDATE_ENDS

_SIGNS_OF_TRAINING = (Event.OPTIMIZER_END, Event.STEP)
# What follows these, or a loader's end, is too rare and too long to be estimated from a sample.
_RARE = (
    Event.CHECKPOINT,
    Event.COMPILE,
    Event.ITERATE,
    Event.DROPPED,
    Event.EVAL_MODE,
    Event.STALL,
    Event.STAGE,
    Event.VALIDATE,
    Event.VALIDATE_END,
    Event.GENERATE,
)
_ON_THE_MODELS_STREAM = (Event.BACKWARD, Event.OPTIMIZER, Event.BATCH, Event.EXTRA_BATCH)
# They are logged for the training thread, which is blocked meanwhile.
_ON_AUTOGRADS_THREAD = (Event.SYNC, Event.COMPILE, Event.COMPILE_END)
# The events at which the pace may change.
_BETWEEN_STEPS = frozenset(
    {*TURNS_TO_A_BATCH, *UPDATE_ENDS, Event.STEP, Event.BACKWARD, Event.MODEL}
)
_OTHER_BATCHES = (Event.FETCH, Event.MODEL)
_WHILE_SKIPPING = bits(*_BETWEEN_STEPS, Event.FETCH_END, *_RARE)
_WHILE_DORMANT = bits(Event.ITERATE, Event.SETUP, Event.TRAIN_MODE, Event.STAGE)
# An environment's steps are too many to mark, and the host has waited for the action before each.
_UNMARKED = (Event.BATCH_SIZE, Event.WEIGHTS, Event.BY_BACKWARD, Event.WAKE, *OF_ENVIRONMENTS)
_WHILE_TIMING = bits(*range(CODE_COUNT)) & ~bits(*_UNMARKED)

_EDGES_BEFORE_DORMANT = 1000  # a script that will use a device has started it long before
_MAX_UNREAD = 512  # bounds the events that we hold, where the host runs far ahead
_SEARCH_INTERVAL_NS = 250_000_000  # a search asks each device's allocator, too slow for every edge
_UPDATES_IN_A_STEP = 64  # a step with more may last the whole run, and is timed in parts
_BLOCKED_NS = 50_000  # recording an event takes a few µs, unless it has to wait for room
_HIDDEN_COST = 0.1  # behind a backlog the host's part is free, but the device still has a mark


class DeviceTimer:
    """Times a sample of the training thread's steps, and the stretch after each rare event."""

    def __init__(self) -> None:
        self.accelerator: Accelerator | None = None
        self.thread = core.thread_number()
        self._is_initialised = initialised_check()
        self._has_trained = self._is_open = False
        self._origin = self._at_step = counts()
        self._backwards = self._origin.backwards
        self._guide = Guide.NOBODY
        self._validations = self._search_due_ns = self._edges_without_device = 0
        self._pace, self._slicer = DevicePace(), Slicer()
        self._stream: Any = None
        self._unread: deque[tuple[Edge, Any]] = deque()
        self._read: deque[Edge] = deque()  # taken by the collector's thread
        self._last_read: Any = None
        self._pool: list[Any] = []

    def start(self) -> None:
        if self._is_initialised:
            core.set_hook("on_edge", self._on_edge)
            core.watch_edges(_WHILE_TIMING)

    def stop(self) -> None:
        core.watch_edges(0)
        core.set_hook("on_edge", None)

    def look_again(self) -> None:
        """From any thread: wake up if the script has initialised a device after all."""
        is_dormant = self._edges_without_device >= _EDGES_BEFORE_DORMANT
        if is_dormant and self._is_initialised and self._is_initialised():
            self._edges_without_device = 0
            core.watch_edges(_WHILE_TIMING)

    def read_finished(self) -> None:
        """Read the marks that the device has passed since the last edge."""
        device = self.accelerator
        if device and core.thread_number() == self.thread:
            with faults.contained("device timing"), device.selected():
                if not device.is_capturing():
                    self._read_passed()

    def take_slices(self) -> bytes:
        """From the collector's thread."""
        for _ in range(len(self._read)):
            self._slicer.add(self._read.popleft())
        return self._slicer.take(final=not core.is_recording())

    @uncompiled
    def _on_edge(self, code: int, time_ns: int, detail: int) -> None:
        try:
            is_autograds = detail == IN_BACKWARD and code in _ON_AUTOGRADS_THREAD
            if not (is_autograds or self._is_training_thread(code)):
                return
            if code in (Event.GC, Event.GC_END) and not detail:
                return  # the youngest generation is collected often, in less time than a mark takes
            if code == Event.MODEL and counts().backwards > self._origin.backwards:
                return  # it begins a step only in a loop that does not train
            self._follow(code, time_ns, detail)
            if (self._is_open or self._pace.is_timing) and (device := self._find(time_ns)):
                with device.selected():
                    self._mark(device, Edge(code, detail, time_ns))
                core.watch_edges(_WHILE_TIMING if self._pace.is_timing else _WHILE_SKIPPING)
        except Exception as error:
            self.stop()
            self._unread.clear()
            faults.report("device timing", error)

    def _is_training_thread(self, code: int) -> bool:
        thread = core.thread_number()
        if (code in _SIGNS_OF_TRAINING and not self._has_trained) or code == Event.STAGE:
            self._has_trained = True
            if thread != self.thread:
                self.thread, self._is_open = thread, False
        return thread == self.thread

    def _follow(self, code: int, time_ns: int, detail: int) -> None:
        """Steps are sampled. The stretch from a rare event to the next step is always timed."""
        if code == Event.STAGE:
            self._guide, self._validations = detail, 0
        self._validations += (code == Event.VALIDATE) - (code == Event.VALIDATE_END)
        if code in _BETWEEN_STEPS:
            self._keep_pace(code, time_ns)
        self._pace.is_timing |= code in _RARE or (code == Event.FETCH_END and detail == RAISED)
        if code in _ON_THE_MODELS_STREAM:
            self._stream = None

    def _keep_pace(self, code: int, time_ns: int) -> None:
        """Steps that share a fetch are timed together, since they share its time."""
        if code == Event.ITERATE:
            return  # it is timed in any case, and the step's fetch follows
        now, before = counts(), self._at_step
        is_fetch = code == (Event.FETCH if self._guide == Guide.NOBODY else Event.LOAD)
        ended = now.edges - before.edges
        if ended and (is_fetch or ended > now.shared - before.shared):
            self._at_step = now
            self._pace.start_step(time_ns, now.steps_since(self._origin))
        elif code in (_OTHER_BATCHES if self._guide == Guide.NOBODY else (Event.EXTRA_BATCH,)) or (
            code == Event.OPTIMIZER_END and now.updates - before.updates > _UPDATES_IN_A_STEP
        ):
            self._pace.start_other_batch(time_ns)
        else:
            return
        # A prefetcher fetches on a stream of its own, but a graph's replays show nothing else.
        if now.backwards == self._backwards:
            self._stream = None
        self._backwards = now.backwards

    def _find(self, time_ns: int) -> Accelerator | None:
        if self.accelerator:
            return self.accelerator
        if not (self._is_initialised and self._is_initialised()):
            # A script that trains on the CPU with a CUDA build of torch need not keep paying.
            self._edges_without_device += 1
            if self._edges_without_device == _EDGES_BEFORE_DORMANT:
                core.watch_edges(_WHILE_DORMANT)
        elif time_ns >= self._search_due_ns:
            self.look_again()
            self._search_due_ns = time_ns + _SEARCH_INTERVAL_NS
            if found := Accelerator.find():
                found.identify()
                self.accelerator = found
        return self.accelerator

    def _mark(self, device: Accelerator, edge: Edge) -> None:
        if device.is_capturing():
            self._is_open = False
            return
        self._read_passed()
        if len(self._unread) >= _MAX_UNREAD:
            self._is_open = False
            return
        if self._stream is None:
            self._stream = device.current_stream()
        is_hidden = bool(self._unread)
        edge.is_first, self._is_open = not self._is_open, self._pace.is_timing
        edge.guide, edge.is_validating = self._guide, self._validations > 0
        edge.found_idle = not is_hidden and self._stream.query()
        event = self._pool.pop() if self._pool else device.new_event()
        edge.marked_ns = edge.earliest_ns = core.now_ns()
        event.record(self._stream)
        recording_ns = core.now_ns() - edge.marked_ns
        edge.found_queue_full = recording_ns > _BLOCKED_NS and not edge.found_idle
        self._unread.append((edge, event))
        cost_ns = edge.marked_ns - edge.host_ns + recording_ns * (not edge.found_queue_full)
        self._pace.cost_ns += cost_ns * (_HIDDEN_COST if is_hidden else 1)

    def _read_passed(self) -> None:
        while self._unread:
            (edge, event), asked_ns = self._unread[0], core.now_ns()
            if not event.query():
                edge.earliest_ns = asked_ns
                return
            edge.latest_ns = core.now_ns()
            if self._last_read is not None:
                edge.elapsed_ns = round(self._last_read.elapsed_time(event) * 1e6)
                self._pool.append(self._last_read)
            self._last_read = event
            self._read.append(self._unread.popleft()[0])
