"""From the device's times at a step's edges to its time in each phase."""

from dataclasses import dataclass
from typing import NamedTuple

from stepwatch.record.events import EVENT, FIRST_INSTANT, RAISED, Event
from stepwatch.record.guided import GuidedRules
from stepwatch.record.segment import Segment, joined
from stepwatch.record.segmenter import Segmenter
from stepwatch.store.rows import DEVICE_ROW, PHASES, ROW, VALIDATION


@dataclass
class Edge:
    code: int
    detail: int
    host_ns: int
    device_ns: int = 0  # since the step's first edge
    found_idle: bool = False  # a fetch gave a batch on the host, and left the device no work


class TimedStep(NamedTuple):
    weight: int
    edges: list[Edge]
    is_guided: bool = False
    is_validating: bool = False  # from its start

    def pack(self) -> bytes:
        data_idle_ns, data_host_ns = self._idle_in(Event.ITERATE, Event.FETCH)
        gc_idle_ns, gc_host_ns = self._idle_in(Event.GC)
        return DEVICE_ROW.pack(
            self.edges[0].host_ns,
            self.weight,
            *(self._guided_phases() if self.is_guided else self._phases()),
            data_idle_ns,
            gc_idle_ns,
            data_host_ns,
            gc_host_ns,
        )

    def _phases(self) -> list[float]:
        """The host's rules, run on the device's clock."""
        events = [(edge.device_ns, edge.detail, edge.code, 0) for edge in self.edges]
        if events[0][2] in (Event.OPTIMIZER + 1, Event.FETCH + 1):
            del events[0]  # the end of a call in the previous stretch
        end_ns, last_code = self.edges[-1].device_ns, self.edges[-1].code
        if last_code < FIRST_INSTANT and last_code % 2 == 0:
            events.append((end_ns, RAISED, last_code + 1, 0))  # the call is the next stretch's
        segments: list[Segment] = []
        segmenter = Segmenter(0, segments.append, lead=False)
        segmenter.feed([*events, (end_ns, 0, Event.STEP, 0)])
        return joined([*segments, segmenter.tail(None)]).times[: len(PHASES)]

    def _guided_phases(self) -> list[float]:
        events = [(0, VALIDATION, Event.VALIDATE)] * self.is_validating
        events += [(edge.device_ns, edge.detail, edge.code) for edge in self.edges]
        rules = GuidedRules(0, trains=True)
        rows = rules.feed(b"".join(EVENT.pack(*each, 0) for each in events)) + rules.preview(None)
        columns = list(zip(*ROW.iter_unpack(rows), strict=True))
        return [sum(each) for each in columns[1 : 1 + len(PHASES)]]

    def _idle_in(self, *codes: int) -> tuple[int, int]:
        """The device's idle time in these calls, which queue no work, and the host's time.

        Once the device has passed a call's first event, it has nothing to do until its last.
        """
        idle_ns = host_ns = possible_ns = 0
        open_calls: list[int] = []
        for edge, after in zip(self.edges, self.edges[1:], strict=False):
            if edge.code in (*codes, Event.GC):
                open_calls.append(edge.code)
            if open_calls and open_calls[-1] in codes:
                host_ns += after.host_ns - edge.host_ns
                possible_ns += min(after.device_ns - edge.device_ns, after.host_ns - edge.host_ns)
            if open_calls and after.code == open_calls[-1] + 1 and open_calls.pop() in codes:
                idle_ns += possible_ns if after.found_idle or after.code == Event.GC + 1 else 0
                possible_ns = 0
        return idle_ns, host_ns
