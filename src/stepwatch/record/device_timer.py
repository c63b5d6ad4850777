"""Times phases on the device, with events recorded at their edges and read once they are done.

It runs on the training thread only, never during graph capture, and never waits for the device.
"""

import math
import random
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

from stepwatch.record import faults
from stepwatch.record.accelerator import Accelerator, initialised_check
from stepwatch.record.core import core
from stepwatch.record.device_rows import Edge, TimedStep
from stepwatch.record.events import (
    BATCH_ON_DEVICE,
    CODE_COUNT,
    IN_BACKWARD,
    RAISED,
    Event,
    Guide,
    bits,
)
from stepwatch.record.uncompiled import uncompiled

_STEP_ENDS = (Event.OPTIMIZER + 1, Event.STEP)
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
    Event.VALIDATE + 1,
)
_BATCHES = (Event.BATCH, Event.EXTRA_BATCH)
_WHILE_SKIPPING = bits(Event.FETCH, Event.FETCH + 1, *_STEP_ENDS, *_BATCHES, *_RARE)
_WHILE_DORMANT = bits(Event.ITERATE, Event.SETUP, Event.TRAIN_MODE, Event.STAGE)
_WHILE_TIMING = bits(*range(CODE_COUNT)) & ~bits(Event.BATCH_SIZE, Event.SETUP)

_ALWAYS_TIMED_STEPS = 10
_EDGES_BEFORE_DORMANT = 1000
_MAX_EDGES = 4096
_MAX_UNREAD_STEPS = 64
_SEARCH_INTERVAL_NS = 250_000_000


def _allowance_ns(step_ns: float) -> float:
    """What timing may cost per step: 0.5% of it up to 30 µs, and never less than 0.1%."""
    return max(min(30_000, step_ns / 200), step_ns / 1000, 1)


@dataclass
class _Measurement:
    weight: int
    is_guided: bool
    is_validating: bool
    edges: list[Edge] = field(default_factory=list)
    events: list[Any] = field(default_factory=list)
    cost_ns: int = 0
    stream_id: int | None = None


class DeviceTimer:
    def __init__(self) -> None:
        self.accelerator: Accelerator | None = None
        self.thread = core.thread_number()
        self.steps_seen = 0
        self.timed: deque[TimedStep] = deque()  # taken by the collector's thread
        self._is_initialised = initialised_check()
        self._has_trained = self._batch_at_hand = self._is_guided = False
        self._validations = self._search_due_ns = self._edges_without_device = 0
        self._open: _Measurement | None = None
        self._unread: deque[_Measurement] = deque()
        self._pool: list[Any] = []
        self._untimed = self._to_skip = 0
        self._cost_ns = self._step_ns = 0.0
        self._random = random.Random(0)  # our own, so that the script's numbers don't change

    def start(self) -> None:
        if self._is_initialised:
            core.set_hook("on_edge", self._on_edge)
            core.watch_edges(_WHILE_SKIPPING)

    def stop(self) -> None:
        core.watch_edges(0)
        core.set_hook("on_edge", None)

    def look_again(self) -> None:
        """From any thread: wake up if the script has initialised a device after all."""
        is_dormant = self._edges_without_device >= _EDGES_BEFORE_DORMANT
        if is_dormant and self._is_initialised and self._is_initialised():
            self._edges_without_device = 0
            core.watch_edges(_WHILE_SKIPPING)

    def read_finished(self) -> None:
        """Read what the device has finished, the step in progress included."""
        device = self.accelerator
        if device and core.thread_number() == self.thread:
            with faults.contained("device timing"), device.selected():
                if device.stream_unless_capturing() is not None:
                    self._close()
                    self._read()

    @uncompiled
    def _on_edge(self, code: int, time_ns: int, detail: int) -> None:
        try:
            # Autograd's thread logs that wait for the training thread, which is blocked meanwhile.
            if (code, detail) != (Event.SYNC, IN_BACKWARD) and not self._is_training_thread(code):
                return
            if code == Event.STAGE:
                self._is_guided, self._validations = detail != Guide.NOBODY, 0
            self._validations += (code == Event.VALIDATE) - (code == Event.VALIDATE + 1)
            if self.accelerator or self._find(time_ns):
                self._handle(code, time_ns, detail)
        except Exception as error:
            self.stop()
            self._open = None
            self._unread.clear()
            faults.report("device timing", error)

    def _is_training_thread(self, code: int) -> bool:
        thread = core.thread_number()
        if (code in _STEP_ENDS and not self._has_trained) or code == Event.STAGE:
            self._has_trained = True
            if thread != self.thread:
                self.thread, self._open, self._batch_at_hand = thread, None, False
        return thread == self.thread

    def _find(self, time_ns: int) -> bool:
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
        return self.accelerator is not None

    def _handle(self, code: int, time_ns: int, detail: int) -> None:
        """Steps are sampled. The stretch from a rare event to the next step is always timed."""
        # A step runs from fetch to fetch, or from optimizer to optimizer where there are none.
        starts_step = code == Event.FETCH or (code in _STEP_ENDS and not self._batch_at_hand)
        if self._is_guided:
            starts_step = code in _BATCHES
        ran_out = code == Event.FETCH + 1 and detail == RAISED
        if code == Event.FETCH or code in _STEP_ENDS or ran_out:
            self._batch_at_hand = code == Event.FETCH
        is_rare = ran_out or code in _RARE
        weight = 0 if is_rare else None
        if starts_step:
            self.steps_seen += 1
            self._untimed += 1
            self._to_skip -= 1
            if self._to_skip < 0:
                weight = self._untimed
        if (self._open or weight is not None) and (device := self.accelerator):
            with device.selected():
                self._record(device, Edge(code, detail, time_ns), starts_step or is_rare, weight)
            core.watch_edges(_WHILE_TIMING if self._open else _WHILE_SKIPPING)

    def _record(self, device: Accelerator, edge: Edge, closes: bool, weight: int | None) -> None:
        """Add the edge to the open measurement, and begin another if it has a weight."""
        stream = device.stream_unless_capturing()
        measurement = self._open
        if stream is None or (measurement and len(measurement.edges) >= _MAX_EDGES):
            self._open = None
            return
        is_collective = edge.code in (Event.SYNC, Event.SYNC + 1)
        if (
            is_collective
            and measurement
            and getattr(stream, "stream_id", None) != measurement.stream_id
        ):
            return  # it runs beside the step's work, on a stream of its own
        if measurement:
            on_device = edge.detail != RAISED and edge.detail & BATCH_ON_DEVICE
            if edge.code == Event.ITERATE + 1 or (edge.code == Event.FETCH + 1 and not on_device):
                edge.found_idle = stream.query()
            self._add_edge(measurement, edge, device, stream)
            if closes:
                self._close()
        if weight is not None:
            self._begin(replace(edge), weight, device, stream)
        if closes:
            self._read()
        if charged := self._open or measurement:
            charged.cost_ns += core.now_ns() - edge.host_ns

    def _begin(self, edge: Edge, weight: int, device: Accelerator, stream: Any) -> None:
        if len(self._unread) < _MAX_UNREAD_STEPS:
            self._open = _Measurement(weight, self._is_guided, self._validations > 0)
            self._open.stream_id = getattr(stream, "stream_id", None)
            self._add_edge(self._open, edge, device, stream)
            if weight:
                self._untimed = 0
                self._to_skip = self._random.randint(0, 2 * (self._stride() - 1))

    def _add_edge(self, to: _Measurement, edge: Edge, device: Accelerator, stream: Any) -> None:
        event = self._pool.pop() if self._pool else device.new_event()
        event.record(stream)
        to.edges.append(edge)
        to.events.append(event)

    def _stride(self) -> int:
        """Time every how many steps. It is varied at random, or it could keep missing updates."""
        if self.steps_seen < _ALWAYS_TIMED_STEPS:
            return 1
        return max(1, math.ceil(self._cost_ns / _allowance_ns(self._step_ns)))

    def _close(self) -> None:
        measurement, self._open = self._open, None
        if measurement:
            self._unread.append(measurement)
            if measurement.weight:
                step_ns = measurement.edges[-1].host_ns - measurement.edges[0].host_ns
                self._step_ns += (step_ns - self._step_ns) / 2
                self._cost_ns += (measurement.cost_ns - self._cost_ns) / 2

    def _read(self) -> None:
        while self._unread and all(event.query() for event in reversed(self._unread[0].events)):
            measurement = self._unread.popleft()
            first, reached_ns = measurement.events[0], 0
            for edge, event in zip(measurement.edges[1:], measurement.events[1:], strict=True):
                reached_ns = max(reached_ns, round(first.elapsed_time(event) * 1e6))
                edge.device_ns = reached_ns
            self.timed.append(
                TimedStep(
                    measurement.weight,
                    measurement.edges,
                    measurement.is_guided,
                    measurement.is_validating,
                )
            )
            self._pool += measurement.events
