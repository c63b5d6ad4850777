"""From the device's times at the edges of phases to slices of its timeline, on the host's clock."""

from collections import deque
from dataclasses import dataclass

from stepwatch.record.native.events import (
    BATCH_ON_DEVICE,
    CALL_OF,
    EVENT,
    IN_BACKWARD,
    RAISED,
    TRAINERS_CALLS,
    Event,
    Guide,
)
from stepwatch.record.sampling.samples import Sample
from stepwatch.record.steps.segmenter import Segmenter
from stepwatch.record.steps.trainer_steps import TrainerRules
from stepwatch.store.rows import DEVICE_SLICE, OTHER, VALIDATION, SliceFlag

_MOST_DRIFT = 1e-4  # between two quartz clocks


@dataclass(slots=True)
class Edge:
    """An event of the loop's that was marked on the device's stream too."""

    code: int
    detail: int
    host_ns: int
    is_first: bool = False  # of a stretch of edges with none left out between them
    guide: int = Guide.NOBODY
    is_validating: bool = False
    found_idle: bool = False
    found_queue_full: bool = False
    # By the host's clock, the device reached the mark between these two.
    earliest_ns: int = 0
    latest_ns: int = 0
    marked_ns: int = 0
    elapsed_ns: int = 0  # on the device, since the previous mark


@dataclass(slots=True)
class _Slice:
    """The time from one edge to the next, on the host and on the device."""

    moment: Sample  # which the rules give its phase, as they do a stack sample
    host_ns: int
    backlog_ns: int
    device_ns: int
    flags: int


class Slicer:
    """Turns the edges that the device has passed into slices, on the collector's thread."""

    def __init__(self) -> None:
        self._last: Edge | None = None
        self._reached_ns = 0  # when the device reached that edge
        self._rules: Segmenter | TrainerRules = TrainerRules(0, trains=True)
        self._moment = _moment(0)
        self._unplaced: deque[_Slice] = deque()
        self._open_calls = self._begun_ns = 0

    def add(self, edge: Edge) -> None:
        last, last_reached_ns = self._last, self._reached_ns
        # The clocks meet wherever the device was found idle. In between, the backlog errs low.
        reached_ns = last_reached_ns + round(edge.elapsed_ns * (1 - _MOST_DRIFT)) if last else 0
        reached_ns = max(edge.earliest_ns, min(reached_ns, edge.latest_ns))
        self._last, self._reached_ns = edge, edge.marked_ns if edge.found_idle else reached_ns
        if last and not edge.is_first:
            times = edge.host_ns - last.host_ns, last_reached_ns - last.marked_ns
            flags = _flags(last, edge)
            self._unplaced.append(_Slice(self._moment, *times, max(0, edge.elapsed_ns), flags))
        if edge.is_first or edge.code == Event.STAGE:
            self._begin(edge)
        self._moment = _moment(edge.host_ns)
        self._feed(edge)

    def take(self, *, final: bool = False) -> bytes:
        """The slices whose phase is known."""
        if final:
            self._settle()
        packed = bytearray()
        while self._unplaced and (moment := self._unplaced[0].moment).phase is not None:
            each = self._unplaced.popleft()
            times = each.host_ns, each.backlog_ns, each.device_ns
            packed += DEVICE_SLICE.pack(moment.time_ns, *times, moment.phase, each.flags)
        return bytes(packed)

    def _settle(self) -> None:
        if isinstance(self._rules, Segmenter):
            self._rules.guess_gap_samples()

    def _begin(self, edge: Edge) -> None:
        self._settle()
        self._open_calls, self._begun_ns = 0, edge.host_ns
        if edge.guide == Guide.NOBODY:
            self._rules = Segmenter(edge.host_ns, lambda segment: None, lead=False)
            return
        self._rules = TrainerRules(edge.host_ns, trains=True)
        if edge.is_validating and edge.code != Event.VALIDATE:
            self._rules.feed(EVENT.pack(edge.host_ns, VALIDATION, Event.VALIDATE, 0))

    def _feed(self, edge: Edge) -> None:
        rules, event = self._rules, (edge.host_ns, edge.detail, edge.code, 0)
        if isinstance(rules, Segmenter):
            if not (edge.is_first and edge.code in CALL_OF):
                rules.feed([event])
            rules.place(self._moment)
            return
        self._open_calls += (edge.code in TRAINERS_CALLS) - (
            CALL_OF.get(edge.code) in TRAINERS_CALLS
        )
        if self._open_calls < 0:  # the stretch began inside this call, which says its phase now
            self._open_calls = 0
            for moment in (x.moment for x in self._unplaced if edge.detail != RAISED):
                if moment.phase == OTHER and moment.time_ns >= self._begun_ns:
                    moment.phase = edge.detail
        rules.feed(EVENT.pack(*event))
        self._moment.phase = rules.state[0]


def _moment(time_ns: int) -> Sample:
    return Sample(time_ns, 0, 0, 0, 0, 0, 0)


def _flags(start: Edge, end: Edge) -> int:
    on_host = end.detail == RAISED or not end.detail & BATCH_ON_DEVICE
    is_fetch = end.code == Event.ITERATE_END or (end.code == Event.FETCH_END and on_host)
    queues_nothing = end.code == Event.GC_END or (is_fetch and end.found_idle)
    return (
        SliceFlag.QUEUES_NOTHING * queues_nothing
        | SliceFlag.QUEUE_WAS_FULL * end.found_queue_full
        | SliceFlag.IN_BACKWARD * ((start.code, start.detail) == (Event.SYNC, IN_BACKWARD))
    )
