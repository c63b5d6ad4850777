"""Samples every thread's stack, from a thread of its own."""

import functools
import random
import sys
from collections.abc import Callable
from typing import Final, NamedTuple

from stepwatch.record import facts
from stepwatch.record.core import core
from stepwatch.record.sample import Sample
from stepwatch.record.sample_rate import SampleRate
from stepwatch.record.stack_table import Codes, StackTable
from stepwatch.record.stacks import known_threads, stacks
from stepwatch.record.threads import start_thread
from stepwatch.record.unpatched import thread, time
from stepwatch.store.records import Suspension
from stepwatch.store.samples import NO_THREAD, State

_MAX_WATCHED: Final = 64
_SUSPENDED_NS: Final = 3_000_000_000
_MAX_BACKLOG: Final = 8192
_GIL_WAS_HELD_NS: Final = 20_000
_IN_ONE_CALL_NS: Final = 1_000_000
_IN_BACKWARD: Final = "_engine_run_backward"
_LATE_NS: Final = 500_000
_MIN_SAMPLES_TO_JUDGE: Final = 200


def hiding_our_interval(getter: Callable[[], float]) -> Callable[[], float]:
    @functools.wraps(getter)
    def getswitchinterval() -> float:
        return stacks.usual_interval_s(getter())

    return getswitchinterval


class _Raw(NamedTuple):
    time_ns: int
    weight_ns: float
    waited_ns: int  # for the GIL
    watched: dict[int, int]
    names: dict[int, str]  # a thread may have ended by the time that this is read
    runnable: int
    stacks: dict[int, bytes | None]
    tags: dict[int, tuple[int, str | None]]


class StackSampler:
    def __init__(self, add_note: Callable[[str], None]) -> None:
        self._add_note = add_note
        self.table = StackTable()
        self._is_prompt = sys.version_info < (3, 15) and stacks.find_interval(
            round(sys.getswitchinterval() * 1e6)
        )
        self._rate = SampleRate()
        self._raw: list[_Raw] = []
        self._codes: Codes = {}
        self._lock = thread.allocate_lock()
        self._watched: dict[int, int] = {}  # each thread's bit
        self._names: dict[int, str] = {}
        self._not_autograd: set[int] = set()
        self._taken = self._late = 0
        self._spent = 0, 0  # samples, and the CPU time that they took
        self._turn: object | None = None  # a thread ends once this is no longer its own
        if not self._is_prompt:
            add_note(
                "The sampler had to wait for the GIL here, so Python code that runs for under "
                "5 ms at a time is booked to the next call that releases it."
            )

    def start(self, fixed_hz: float | None) -> None:
        self._rate.fix(fixed_hz)
        if not self._turn:
            turn = self._turn = object()
            start_thread(lambda: self._run(turn), "stack sampling")

    def stop(self) -> None:
        self._turn = None

    def count_fork(self) -> None:
        self._rate.count_fork()

    def _run(self, turn: object) -> None:
        stacks.wake_promptly()
        # Our own generator, since the script's has been seeded.
        jitter, thread_ids, thread_count = random.Random().random, self._watch(), 0
        due_ns, cpu_before_ns = time.monotonic_ns(), time.thread_time_ns() - self._spent[1]
        while self._turn is turn:
            # Moments are drawn whatever the script does, and so can't fall in with its steps.
            period_ns = self._rate.period_ns
            due_ns += int(period_ns * (0.5 + jitter()))
            runnable, waited_ns = core.idle(stacks.wait_until, (due_ns, thread_ids))
            if self._turn is not turn:
                return
            with self._lock:
                found = stacks.read_stacks(self._codes, core.own_threads)
                now_ns, tags = core.now_ns(), core.thread_tags()
                # A call that kept the GIL also stands for the moments that passed meanwhile.
                late_ns, missed = time.monotonic_ns() - due_ns, 0.0
                if late_ns > period_ns / 2:
                    missed = int(late_ns / period_ns + jitter() - 0.5) * period_ns
                    due_ns += int(missed)
                # This thread overslept, and not for want of the GIL: so did all the others.
                if (stopped_ns := late_ns - waited_ns) > _SUSPENDED_NS:
                    facts.add(Suspension(now_ns, stopped_ns))
                    missed = 0
                if len(self._raw) < _MAX_BACKLOG:
                    timing = now_ns, period_ns + missed, waited_ns
                    threads = self._watched, self._names
                    self._raw.append(_Raw(*timing, *threads, runnable, found, tags))
            self._taken += 1
            self._late += late_ns - waited_ns > _LATE_NS
            if len(found) != thread_count or not self._taken % 16:
                thread_ids, thread_count = self._watch(), len(found)
                self._spent = self._taken, time.thread_time_ns() - cpu_before_ns

    def _watch(self) -> tuple[int, ...]:
        threads = known_threads()
        self._names = {ident: name for ident, (name, _) in threads.items()}
        self._watched = {ident: bit for bit, ident in enumerate(list(threads)[:_MAX_WATCHED])}
        return tuple(native_id for _, native_id in threads.values())

    # The rest runs on the collector's thread.

    def take(self) -> list[Sample]:
        started_ns = time.thread_time_ns()
        with self._lock:
            raw, self._raw = self._raw, []
            codes, self._codes = self._codes, {}
        self.table.use_codes(codes)
        samples = [sample for each in raw for sample in self._samples_of(each)]
        self.table.use_codes({})
        if self.table.is_full:
            self._add_note("There were too many different stacks. New ones lack their last frames.")
        if self._late > 0.15 * max(self._taken, _MIN_SAMPLES_TO_JUDGE):
            self._add_note(
                "The sampler often had to wait for a core, which favours functions that block "
                "over those that compute."
            )
        self._rate.adjust(*self._spent, time.thread_time_ns() - started_ns)
        return samples

    def _samples_of(self, raw: _Raw) -> list[Sample]:
        time_ns, weight_ns, waited_ns, watched, known, runnable, found, tags = raw
        if waited_ns > _IN_ONE_CALL_NS and self._is_prompt:
            time_ns -= waited_ns // 2  # a collection, for one, is over once we have the GIL
        gil = State.GIL_HELD if waited_ns > _GIL_WAS_HELD_NS and runnable >= 0 else 0
        table, samples = self.table, []
        packed = {ident: stack for ident, stack in found.items() if stack}
        grafted = self._graft_autograd(packed, known)
        for ident, stack in packed.items():
            state = gil
            if ident in watched and runnable >= 0 and ident != grafted:
                state |= State.RUNNING if runnable >> watched[ident] & 1 else State.BLOCKED
            number, span = tags.get(ident, (NO_THREAD, None))
            names = table.name(known.get(ident)), table.name(span)
            samples.append(Sample(time_ns, weight_ns, table.number(stack), number, *names, state))
        return samples

    def _graft_autograd(self, packed: dict[int, bytes], known: dict[int, str]) -> int | None:
        """Put what an autograd thread runs on top of the thread that waits for it."""
        foreign = [ident for ident in packed if ident not in known]
        waiting = [
            ident
            for ident, stack in packed.items()
            if foreign and ident in known and self.table.innermost_name(stack) == _IN_BACKWARD
        ]
        if not waiting:
            self._not_autograd = set(foreign)
            return None
        working = [ident for ident in foreign if ident not in self._not_autograd]
        for ident in working:
            packed[waiting[0]] = packed.pop(ident) + packed[waiting[0]]
        return waiting[0] if working else None
