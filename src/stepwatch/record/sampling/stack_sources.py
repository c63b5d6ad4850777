"""The two ways to sample stacks: from the threads' memory as they run, or with the GIL."""

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from stepwatch.record.native.core import core
from stepwatch.record.native.stacks import stacks
from stepwatch.record.sampling.frame_layouts import known_layout
from stepwatch.record.sampling.sampled_code import SampledCode
from stepwatch.record.sampling.samples import RawSample
from stepwatch.record.sampling.stack_table import Code
from stepwatch.store.samples import NO_THREAD
from stepwatch.system.unpatched import thread, time

_OWN_THREAD = -1  # in place of a native id, for a thread that the sampler is to skip
_MAX_BACKLOG = 16384  # samples, so that memory stays flat if the collector is held up
_PROGRAMS = ("__main__", "<module>"), ("runpy", "_run_module_as_main")  # outermost frames


class SampleBatch(NamedTuple):
    """The raw samples since the last batch, with the code and span names that they refer to."""

    samples: list[RawSample]
    codes: Mapping[int, Code]
    span_names: dict[int, str]
    # These are totals since the start.
    moments: int
    late_moments: int  # at which the sampler had to wait for a core
    cpu_ns: int


class MemorySource:
    """Samples by reading the threads' memory from C, while they run and without the GIL."""

    def __init__(self, sampler: "stacks.Sampler") -> None:
        self._sampler, self._codes = sampler, SampledCode()
        self.set_period, self.next_turn = sampler.set_period, sampler.next_turn

    def run(self, turn: int) -> int:
        return core.idle(self._sampler.run, (turn,))

    def watch(self, native_ids: dict[int, int]) -> None:
        for ident, native_id in (native_ids | dict.fromkeys(core.own_threads, _OWN_THREAD)).items():
            self._sampler.watch(ident, native_id)

    @contextlib.contextmanager
    def take(self) -> Iterator[SampleBatch]:
        samples, hints, *totals = self._sampler.take()
        self._codes.begin(hints)
        try:
            yield SampleBatch(samples, self._codes, core.span_names(), *totals)
        finally:
            self._codes.end()


class GilSource:
    """The fallback, which samples with the GIL.

    It gets that when a thread lets go or after 5 ms, and can't tell whether a thread is running.
    """

    def __init__(self) -> None:
        self._jitter = random.Random().random  # our own, since the script's has been seeded
        self._lock = thread.allocate_lock()
        self._samples: list[RawSample] = []
        self._codes: dict[int, Code] = {}
        self._span_names: dict[int, str] = {}
        self._period_ns, self._due_ns = 1e9, 0
        self._turn = self._moments = self._cpu_ns = 0

    def set_period(self, period_ns: float) -> None:
        self._period_ns = period_ns

    def next_turn(self) -> int:
        self._turn, self._due_ns = self._turn + 1, time.monotonic_ns()
        return self._turn

    def watch(self, native_ids: dict[int, int]) -> None:
        """Do nothing, since Python has no way to ask whether those threads are running."""

    def run(self, turn: int) -> int:
        """Sleep until the next moment, and sample every thread once."""
        started_ns, period_ns = time.thread_time_ns(), self._period_ns
        self._due_ns += int(period_ns * (0.5 + self._jitter()))
        core.idle(time.sleep, (max(0, self._due_ns - time.monotonic_ns()) / 1e9,))
        if turn != self._turn:
            return 0
        # A call that kept the GIL also stands for the moments that passed meanwhile.
        late = (time.monotonic_ns() - self._due_ns) / period_ns
        missed_ns = int(late + self._jitter() - 0.5) * period_ns if late > 0.5 else 0
        self._due_ns += int(missed_ns)
        with self._lock:
            if len(self._samples) < _MAX_BACKLOG:
                self._add(period_ns + missed_ns)
            self._moments += 1
            self._cpu_ns += time.thread_time_ns() - started_ns
        return 0

    def _add(self, weight_ns: float) -> None:
        found = stacks.read_stacks(self._codes, core.own_threads)
        now_ns, tags = core.now_ns(), core.thread_tags()
        for ident, packed in found.items():
            number, span = tags.get(ident, (NO_THREAD, None))
            if span:
                self._span_names[id(span)] = span
            if packed:
                self._samples.append((now_ns, weight_ns, ident, packed, number, id(span), 0))

    @contextlib.contextmanager
    def take(self) -> Iterator[SampleBatch]:
        with self._lock:
            batch = self._samples, self._codes, self._span_names
            self._samples, self._codes, self._span_names = [], {}, {}
        yield SampleBatch(*batch, self._moments, 0, self._cpu_ns)


def best_source() -> MemorySource | GilSource:
    layout = known_layout()
    if layout and hasattr(stacks, "Sampler"):
        sampler = stacks.Sampler(layout, core.tags)
        if _reads_rightly(sampler):
            if _is_under_the_program():
                sampler.read_directly()
            return MemorySource(sampler)
    return GilSource()


def _is_under_the_program() -> bool:
    """Whether our frames are the main program's. A greenlet's are unmapped when it ends."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    outermost = frame.f_globals.get("__name__"), frame.f_code.co_name
    return outermost in _PROGRAMS and "greenlet" not in sys.modules  # one may `exec` a script


def _reads_rightly(sampler: "stacks.Sampler") -> bool:
    """Whether the sampler finds our own frame, which it can't if a sandbox refuses its call."""
    read, caller = sampler.read_own(), sys._getframe(1)
    function = id(best_source) if sys.version_info >= (3, 11) else 0
    expected = id(caller.f_code), caller.f_lasti, function, id(globals())
    return read[1:2] == [expected] and stacks.globals_at(id(globals())) is globals()
