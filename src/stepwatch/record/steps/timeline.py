"""From the event log of all threads to each thread's rows."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stepwatch.record.native.core import core
from stepwatch.record.native.events import (
    ALL_THREADS,
    CODE_AT,
    EVENT,
    IN_BACKWARD,
    NO_SIGN_OF_A_LOOP,
    Event,
    Guide,
)
from stepwatch.record.sampling.samples import Sample
from stepwatch.record.steps.excerpts import Excerpts
from stepwatch.record.steps.live_totals import LiveTotals
from stepwatch.record.steps.repeats import FastRules
from stepwatch.record.steps.trainer_steps import TrainerRules
from stepwatch.store.records import Excerpt, Rows
from stepwatch.store.rows import ROW

_MAX_THREADS = 256  # bounds the memory of a script that starts a thread for each batch
_NO_ACTIVITY = bytes([Event.GC, Event.GC_END, Event.WAKE])  # other threads set off collections too
_COMPILING = (Event.COMPILE, Event.COMPILE_END)


class LoopPosition(NamedTuple):
    """Where a thread's loop stands, as of the last event that the collector has seen."""

    thread: int
    active_ns: int  # of its last event
    phase: int
    is_evaluating: bool


class _ThreadTimeline:
    """One thread's rows, samples and excerpts, under the rules of its current stage."""

    def __init__(self, number: int, start_ns: int, totals: LiveTotals) -> None:
        self._number, self._totals = number, totals
        self.excerpts = Excerpts(number)
        self.rules: FastRules | TrainerRules = FastRules(start_ns)
        self.queued = bytearray()
        self.has_changed = self.has_trained = self.is_active = False
        self.active_ns = start_ns
        self._final: list[bytes] = []
        self._final_count = 0
        self._preview = b""
        self.samples: deque[Sample] = deque()

    def feed(self, events: bytes) -> None:
        core.make_way()
        codes, done = events[CODE_AT :: EVENT.size], 0
        self.has_trained = self.has_trained or Event.BACKWARD in codes
        if own := len(codes.rstrip(_NO_ACTIVITY)):
            self.is_active = True
            self.active_ns = EVENT.unpack_from(events, (own - 1) * EVENT.size)[0]
        while (at := codes.find(Event.STAGE, done)) >= 0:
            self._feed_rules(events[done * EVENT.size : (at + 1) * EVENT.size])
            self._change_rules(*EVENT.unpack_from(events, at * EVENT.size)[:2])
            done = at + 1
        self._feed_rules(events[done * EVENT.size :])

    def _feed_rules(self, events: bytes) -> None:
        if rows := self.rules.feed(events):
            self._final.append(rows)
        self._pass_on(events, rows)

    def _pass_on(self, events: bytes, rows: bytes) -> None:
        core.make_way()
        self.excerpts.add(events, rows)
        self._totals.add(self._number, rows)

    def _change_rules(self, time_ns: int, guide: int) -> None:
        old = self.rules
        if guide == Guide.NOBODY:
            self.rules = FastRules(time_ns)
        else:
            self.rules = TrainerRules(time_ns, trains=guide == Guide.TRAINING)
        self.rules.unplaced, old.unplaced = old.unplaced, deque()
        old.place_the_rest(final=True)
        self._final.append(rows := old.preview(time_ns))
        self._pass_on(b"", rows)
        self.excerpts.begin_stage()

    def take_placed(self, *, final: bool) -> Iterator[Sample]:
        self.rules.place_the_rest(final=final)
        while self.samples and self.samples[0].phase is not None:
            yield self.samples.popleft()

    def changes(self, end_ns: int | None, *, final: bool) -> Rows | None:
        """The rows that differ from those given before.

        They include a preview of the undecided ones, so a file is whole whenever it is read.
        """
        preview = self.rules.preview(end_ns)
        if final:
            self._pass_on(b"", preview)
        first, before, now = self._final_count, self._preview, b"".join([*self._final, preview])
        self._final_count += (len(now) - len(preview)) // ROW.size
        self._final, self._preview, self.has_changed = [], preview, False
        if now == before:
            return None
        same = 0
        while same < len(now) and now[same : same + ROW.size] == before[same : same + ROW.size]:
            same += ROW.size
        return Rows(self._number, first + same // ROW.size, now[same:])


class StepTimeline:
    """Sorts events and samples by thread, and gives the rows that have changed."""

    def __init__(self, start_ns: int) -> None:
        self._start_ns = start_ns
        self._threads: dict[int, _ThreadTimeline] = {}
        self.left_out_threads = False
        self.totals = LiveTotals()
        self._unclaimed: list[Sample] = []

    def feed(self, events: bytes, samples: Sequence[Sample] = ()) -> list[Sample]:
        """Return the samples of threads that run no loop. All were taken before `events`."""
        self._unclaimed = list(samples)
        for number in self._threads:
            self._claim_samples(number)
        if events:
            self._feed(events)
        return self._unclaimed

    def position(self) -> LoopPosition | None:
        """Of the thread that trains, or else of the one that last did anything."""
        active = [(number, x) for number, x in self._threads.items() if x.is_active]
        ranked = [(x.has_trained, x.active_ns, number) for number, x in active]
        if not ranked:
            return None
        _, active_ns, number = max(ranked)
        return LoopPosition(number, active_ns, *self._threads[number].rules.state)

    @property
    def passes(self) -> int:
        """Over a training loader, that have ended in this stage."""
        return max((x.rules.ended_passes for x in self._threads.values()), default=0)

    def take_samples(self, *, final: bool = False) -> list[Sample]:
        """Those whose phase is now known."""
        return [x for thread in self._threads.values() for x in thread.take_placed(final=final)]

    def take_excerpts(self) -> Iterator[Excerpt]:
        for thread in self._threads.values():
            taken, thread.excerpts.taken = thread.excerpts.taken, []
            yield from taken

    def _claim_samples(self, number: int) -> None:
        own = [sample for sample in self._unclaimed if sample.thread == number]
        self._unclaimed = [sample for sample in self._unclaimed if sample.thread != number]
        self._threads[number].samples += own
        self._threads[number].rules.unplaced += own

    def _feed(self, events: bytes) -> None:
        if len(self._threads) == 1 and core.all_concern(min(self._threads), events):
            (thread,) = self._threads.values()
            thread.feed(events)
            thread.has_changed = True
            return
        for index, (_, detail, code, number) in enumerate(EVENT.iter_unpack(events)):
            event = events[index * EVENT.size : (index + 1) * EVENT.size]
            if code in _COMPILING and detail == IN_BACKWARD and number not in self._threads:
                number = next(self._in_backward(), number)
            if number == ALL_THREADS:
                for thread in self._threads.values():
                    thread.queued += event
            elif number in self._threads or (code not in NO_SIGN_OF_A_LOOP and self._admit(number)):
                self._threads[number].queued += event
                self._threads[number].has_changed = True
        self._deliver()

    def _deliver(self) -> None:
        for thread in self._threads.values():
            if thread.queued:
                thread.feed(bytes(thread.queued))
                thread.queued.clear()

    def _in_backward(self) -> Iterator[int]:
        """Those for which autograd's own threads run hooks and nested passes, and compile."""
        self._deliver()
        return (number for number, thread in self._threads.items() if thread.rules.in_backward)

    def _admit(self, number: int) -> bool:
        if next(self._in_backward(), None) is not None:
            return False
        if len(self._threads) >= _MAX_THREADS:
            self.left_out_threads = True
            return False
        self._threads[number] = _ThreadTimeline(number, self._start_ns, self.totals)
        self._claim_samples(number)
        return True

    def changes(self, *, final: bool = False, end_ns: int | None = None) -> Iterator[Rows]:
        for thread in self._threads.values():
            if (final or thread.has_changed) and (rows := thread.changes(end_ns, final=final)):
                yield rows
