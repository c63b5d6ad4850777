"""The driver's readings of the share of time in which a kernel ran."""

from typing import NamedTuple

import numpy as np

from stepwatch.analysis.run.loop import Loop
from stepwatch.analysis.run.steps import warmup_count
from stepwatch.store.records import ResourceReading

_JUST_AFTER_NS = 50e6  # the driver's period is 1/6 s or more, so such a reading is still the loop's
_HIGH = 0.8  # the quantile of the readings that chance alone would not hold down


class Utilization(NamedTuple):
    mean: float
    high: float
    error: float  # the mean's standard one
    readings: int

    def weighed_against(self, guess: float) -> float:
        """A few scattered readings move a guess only as far as they differ from it for certain."""
        gap = self.mean - guess
        return guess + gap**3 / (gap**2 + (2 * self.error) ** 2) if gap else guess


def is_shared(records: list[ResourceReading], loop: Loop) -> bool:
    """Whether another process worked on the device for a good part of the loop."""
    shared = [x.device_is_shared for x in records if loop.start_ns <= x.time_ns <= loop.end_ns]
    return sum(shared) > len(shared) / 10


def utilization_in(records: list[ResourceReading], loop: Loop, tail_s: float) -> Utilization | None:
    """After the warm-up. Each reading is of the moments before it."""
    since_ns = int(loop.step_start_ns[warmup_count(loop)])
    until_ns = loop.end_ns + tail_s * 1e9 + _JUST_AFTER_NS
    inside = [x for x in records if since_ns <= x.time_ns <= until_ns]
    columns = [
        (x.time_ns, x.device_utilization_samples, x.device_utilization_total) for x in inside
    ]
    spans_ns, readings, totals = np.diff(np.array(columns, np.float64).reshape(-1, 3), axis=0).T
    known = (readings > 0) & (spans_ns > 0)
    if not known.any():
        return None
    shares = np.clip(totals[known] / readings[known], 0, 1)
    mean = float(np.average(shares, weights=spans_ns[known]))
    high = max(mean, float(np.quantile(shares, _HIGH)))
    # From neighbours' differences, since a load that changes slowly is no error.
    error = float(np.sqrt(np.sum(np.diff(shares) ** 2) / 2) / len(shares))
    return Utilization(mean, high, error, int(readings[known].sum()))
