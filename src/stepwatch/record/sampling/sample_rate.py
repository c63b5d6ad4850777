"""How often to sample: densely while a run is young, and always within a budget."""

import itertools
import math
from collections import deque
from collections.abc import Callable

from stepwatch.record.sampling.samples import Sample
from stepwatch.store.rows import BACKWARD, OPTIMIZER, VALIDATION
from stepwatch.store.samples import NO_THREAD, State
from stepwatch.system.unpatched import time

# 2,500 samples put a share within 3 points, all but three times in a thousand.
_YOUNG_HZ, _YOUNG_S = 125.0, 20.0
# After that the rate falls as the root of the age, and so samples grow as it.
_HZ_AT_ONE_SECOND, _LAST_HZ = 141.0, 2.0
_LEAST_NEED = 1 / 3  # of the young rate, since rare work and single steps need samples too
_RECENT = 128  # samples by which the need is judged, so that it follows a change in the loop
_MIN_IN_LOOP = _RECENT / 2  # with fewer of them in the loop, its shares are too rough to go by
_TRAINING = (BACKWARD, OPTIMIZER)
_BUDGET = 0.005  # of the wall time, so that sampling is cheap enough to leave on
_SPENDING_S = 2  # over which credit is spent, so that one second can't use it all
_CREDIT_NS = 250_000_000  # so that a short run has enough samples, even dear ones
_FORK_NS = 6_000_000  # after a fork, each page that we write to is copied
_USUAL_NS = 100_000  # for a sample, until some have been measured


class SampleRate:
    """Works out the period between samples, from the run's age, its need and their cost."""

    def __init__(self, is_worker: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self.period_ns = 1e9 / _YOUNG_HZ
        self._young_s = 0 if is_worker else _YOUNG_S  # the samples of several are added up
        self._is_fixed = False
        self._clock = clock
        self._started_s = self._adjusted_s = clock()
        self._credit_ns: float = _CREDIT_NS
        self._sampler_cpu_ns = self._moments = self._processing_ns = 0
        # The lower of two counts, so that a one-off cost does not pass for that of each sample.
        self._costs_ns = deque[float]([_USUAL_NS], maxlen=2)
        self._recent = deque[tuple[Sample, bool]](maxlen=_RECENT)  # and whether it shows training
        self._need: float | None = None  # as a share of the full rate

    def fix(self, hz: float | None) -> None:
        self._is_fixed = hz is not None
        self.period_ns = 1e9 / hz if hz else self.period_ns

    def begin_again(self) -> None:
        """Count the run's age from now, since imports and set-up are no part of its loop."""
        self._started_s, self._credit_ns = self._clock(), _CREDIT_NS
        if not self._is_fixed:
            self.period_ns = 1e9 / _YOUNG_HZ

    def count_fork(self) -> None:
        """Charge a fork to the credit, so that a loop that keeps forking is sampled less."""
        self._credit_ns -= _FORK_NS

    def judge_need(self, samples: list[Sample], *, only_trains: bool, is_training: bool) -> None:
        """Work out what share of the full rate the loop needs.

        `is_training` says that backward passes ran before and among the samples, hit or not.
        The greatest need so far holds, since a loop may go back to what it did earlier.
        """
        if not only_trains:
            self._need = 1.0
        elif samples and self._need != 1 and self._adjusted_s - self._started_s <= self._young_s:
            busy = [x for x in samples if x.thread != NO_THREAD or not x.state & State.BLOCKED]
            self._recent += ((x, is_training or x.phase in _TRAINING) for x in busy)
            # Set-up and the wait for a first batch say nothing about the loop.
            in_loop = [x for x, _ in itertools.dropwhile(lambda x: not x[1], self._recent)]
            if len(in_loop) >= _MIN_IN_LOOP:
                self._need = min(max(_need_of(in_loop), self._need or _LEAST_NEED), 1.0)
            elif self._need:
                self._need = 1.0

    def adjust(self, moments: int, sampler_cpu_ns: int, processing_ns: int) -> None:
        """Set the period, by what the latest samples have cost.

        The first two arguments are totals, read at one moment. The last is since the previous call.
        """
        now_s, samples = self._clock(), moments - self._moments
        self._processing_ns += processing_ns
        self._credit_ns += (now_s - self._adjusted_s) * 1e9 * _BUDGET
        if samples > 0:
            cost_ns = max(0, sampler_cpu_ns - self._sampler_cpu_ns) + self._processing_ns
            self._costs_ns.append(cost_ns / samples)
            self._credit_ns -= cost_ns
            self._sampler_cpu_ns, self._moments, self._processing_ns = sampler_cpu_ns, moments, 0
        self._credit_ns, self._adjusted_s = min(max(self._credit_ns, 0), _CREDIT_NS), now_s
        if self._is_fixed:
            return
        age_s = max(now_s - self._started_s, 1)
        hz = _YOUNG_HZ if age_s <= self._young_s else _HZ_AT_ONE_SECOND / math.sqrt(age_s)
        allowance_ns = _BUDGET * 1e9 + self._credit_ns / _SPENDING_S  # for the next second
        hz = min(hz, _YOUNG_HZ * (self._need or 1), allowance_ns / min(self._costs_ns))
        self.period_ns = 1e9 / max(hz, _LAST_HZ)


def _need_of(samples: list[Sample]) -> float:
    """The largest variance that a share can have in this loop, over the largest in any loop.

    Phases are timed exactly, and samples only divide each. A part q of a phase of size w has a
    variance that goes with w q (1 - q). No part is nearer a half than a place that holds more.
    """
    phases: dict[int | None, dict[int, float]] = {}
    thread = next((x.thread for x in samples if x.phase is not None), None)
    for each in samples:
        if each.thread == thread and each.phase is None:
            continue  # its step is still going on, so it counts next time
        is_timed = each.thread == thread and each.phase != VALIDATION
        places = phases.setdefault(each.phase if is_timed else None, {})
        places[each.stack] = places.get(each.stack, 0.0) + each.weight_ns
    # Other threads' work, and validation, which the report may join to other phases.
    untimed_ns = sum(phases.pop(None, {}).values())
    total_ns = largest_ns = 0.0
    for places in phases.values():
        phase_ns = sum(places.values())
        part = max(0.5, max(places.values()) / phase_ns)
        total_ns += phase_ns
        largest_ns = max(largest_ns, phase_ns * 4 * part * (1 - part))
    return (largest_ns + untimed_ns) / total_ns if total_ns else 1.0
