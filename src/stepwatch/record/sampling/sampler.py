"""Samples every thread's stack, from a thread of its own."""

from collections.abc import Callable
from typing import Final

from stepwatch.record import facts
from stepwatch.record.native.core import core
from stepwatch.record.native.stacks import known_threads, stacks
from stepwatch.record.sampling.sample_rate import SampleRate
from stepwatch.record.sampling.samples import RawSample, Sample
from stepwatch.record.sampling.stack_sources import GilSource, best_source
from stepwatch.record.sampling.stack_table import StackTable
from stepwatch.record.threads import start_thread
from stepwatch.store.records import Suspension
from stepwatch.store.samples import State
from stepwatch.system.unpatched import time

_IN_BACKWARD: Final = "_engine_run_backward"
_IN_THREADING: Final = "_bootstrap"  # which tells a thread that ended before we saw its name
_ONE_MOMENT_NS: Final = 400_000  # threads are read in turn, and two moments are further apart
_MIN_MOMENTS_TO_JUDGE: Final = 200  # so that a few late ones at the start bring no note
_OFTEN_LATE: Final = 0.15  # of the moments, beyond which the shares of functions may be skewed


class StackSampler:
    """Runs the sampling thread, and turns its raw stacks into numbered samples."""

    def __init__(self, add_note: Callable[[str], None], is_worker: bool = False) -> None:
        self._add_note = add_note
        self.table = StackTable()
        self._source, self._rate = best_source(), SampleRate(is_worker)
        self._names: dict[int, str] = {}  # a thread may have ended when its samples are read
        self._not_autograd: set[int] = set()
        self._previous: list[Sample] = []  # which have been given their phases since
        self._backwards, self._is_training = 0, False  # as of those samples
        self._turn = 0  # a thread ends once this is no longer its own
        if isinstance(self._source, GilSource):
            add_note(
                "The sampler had to wait for the GIL here, so Python code that runs for under "
                "5 ms at a time is booked to the next call that releases it."
            )

    def start(self, fixed_hz: float | None) -> None:
        self._rate.fix(fixed_hz)
        self._source.set_period(self._rate.period_ns)
        if not self._turn:
            turn = self._turn = self._source.next_turn()
            start_thread(lambda: self._run(turn), "stack sampling")

    def stop(self) -> None:
        self._turn = 0
        self._source.next_turn()

    def begin_again(self) -> None:
        self._rate.begin_again()
        self._names |= self._watch()

    def count_fork(self) -> None:
        self._rate.count_fork()

    def _run(self, turn: int) -> None:
        stacks.wake_promptly()
        while self._turn == turn:
            self._names |= self._watch()
            if stopped_ns := self._source.run(turn):
                facts.add(Suspension(core.now_ns(), stopped_ns))

    def _watch(self) -> dict[int, str]:
        threads = known_threads()
        self._source.watch({ident: native_id for ident, (_, native_id) in threads.items()})
        return {ident: name for ident, (name, _) in threads.items()}

    # The rest runs on the collector's thread.

    def take(
        self,
        on_taken: Callable[[], object] = lambda: None,
        *,
        only_trains: bool = False,
        backwards: int = 0,
    ) -> list[Sample]:
        """The samples since the last call. The rate is adjusted by what they show and cost."""
        started_ns, table, current = time.thread_time_ns(), self.table, self._watch()
        names, self._names = self._names | current, current
        with self._source.take() as batch, table.reading(batch.codes):
            on_taken()
            core.make_way()
            raw, idents = batch.samples, {each[2] for each in batch.samples}
            if idents - names.keys() - core.own_threads:
                raw = self._graft_autograd(raw, names)
            threads = {ident: table.name(names.get(ident)) for ident in idents}
            spans = {x: table.name(batch.span_names.get(x)) for x in {each[5] for each in raw}}
            samples = [
                Sample(time_ns, weight_ns, table.number(stack), number, threads[x], spans[y], state)
                for time_ns, weight_ns, x, stack, number, y, state in raw
                if x not in core.own_threads  # a new one is sampled at first
            ]
        core.make_way()
        if table.is_full:
            self._add_note("There were too many different stacks. New ones lack their last frames.")
        if batch.late_moments > _OFTEN_LATE * max(batch.moments, _MIN_MOMENTS_TO_JUDGE):
            self._add_note(
                "The sampler often had to wait for a core, which favours functions that block "
                "over those that compute."
            )
        self._rate.judge_need(
            self._previous, only_trains=only_trains, is_training=self._is_training
        )
        self._previous, self._is_training = samples, 0 < self._backwards < backwards
        self._backwards = backwards
        self._rate.adjust(batch.moments, batch.cpu_ns, time.thread_time_ns() - started_ns)
        self._source.set_period(self._rate.period_ns)
        return samples

    def _graft_autograd(self, raw: list[RawSample], known: dict[int, str]) -> list[RawSample]:
        """Put what an autograd thread runs on top of the thread that waits for it."""
        moments: list[dict[int, RawSample]] = []
        last_ns, name_of = 0, self.table.function_name
        for sample in raw:
            if sample[0] - last_ns > _ONE_MOMENT_NS or sample[2] in moments[-1]:
                moments.append({})
            moments[-1][sample[2]], last_ns = sample, sample[0]
        for moment in moments:
            foreign = {
                ident
                for ident in moment.keys() - known.keys() - core.own_threads
                if name_of(moment[ident][3], outermost=True) != _IN_THREADING
            }
            waiting = [
                ident
                for ident, sample in moment.items()
                if foreign and ident not in foreign and name_of(sample[3]) == _IN_BACKWARD
            ]
            if not waiting:
                self._not_autograd = foreign
                continue
            for ident in foreign - self._not_autograd:
                *_, above, _, _, state = moment.pop(ident)
                time_ns, weight_ns, waiter, stack, number, span, _ = moment[waiting[0]]
                state &= State.GIL_HELD
                moment[waiter] = time_ns, weight_ns, waiter, above + stack, number, span, state
        return [sample for moment in moments for sample in moment.values()]
