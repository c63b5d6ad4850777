"""Time per step and its uncertainty, from steps that are not independent.

A machine is slow for seconds at a time, so neighbouring steps err alike. The unit of evidence is
therefore a tenth of the run, however many steps that has.
"""

import math
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.run.loop import Floats

_BATCHES = 10  # that a run is cut into, each long enough to be nearly independent of the next
_MAX_CORRELATION = 0.6  # of neighbouring batches, which are too few to prove a higher one
_IN_A_BLOCK = 10  # steps. A block's pace leaves out its slowest, and so a single pause
_LEAST_BLOCKS = 5  # with fewer, the fastest is no evidence of a quiet pace
_MAX_STRETCHES = 100  # in a longer run, neighbouring blocks share a pace, which is then less noisy
_MAX_DOUBT = 0.05  # the most that a seldom reached quiet pace adds to its standard error
# Normal noise spreads by 3.45 times its median difference. The rest allows for a short sample.
_CHANCE_SPREAD = 5
# Student's t for a 95% interval, by degrees of freedom.
_T_95 = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 6: 2.45, 9: 2.26, 14: 2.14, 20: 2.09}
_QUIET_PERCENTILES = [10, 25]  # the quiet pace, and one that shows how seldom it was reached
_SPREAD_PERCENTILES = [5, 95]  # of the paces: the fast and slow ends, short of single outliers


class Estimate(NamedTuple):
    """A time per step, with its standard error and that error's degrees of freedom."""

    seconds: float
    error: float | None  # the standard error, as a share of it
    freedom: int = 0


def mean_step(step_s: Floats) -> Estimate:
    mean_s, count = float(step_s.mean()), min(_BATCHES, len(step_s))
    if count < 2 or mean_s <= 0:
        return Estimate(mean_s, None)
    return Estimate(mean_s, _error_of([x.mean() for x in np.array_split(step_s, count)]), count - 1)


def quiet_step(step_s: Floats) -> Estimate | None:
    """The mean, had the whole run gone at the pace of its fastest tenth.

    Other programs only ever slow a run down, so this differs far less between runs than the mean.
    """
    if not (blocks := _blocks(step_s)):
        return None
    mean_s, pace_s = blocks
    quiet_s, next_s = np.percentile(pace_s, _QUIET_PERCENTILES).tolist()
    paced = mean_step(mean_s * np.minimum(1, quiet_s / pace_s))
    # A quiet pace that the run seldom reached says little about another run's.
    return paced._replace(error=math.hypot(paced.error or 0, min(next_s / quiet_s - 1, _MAX_DOUBT)))


def swing(before_s: Floats, after_s: Floats) -> float:
    """How many times slower than its fastest stretches a run's slowest were, for no cause in it.

    What both runs do at the same steps, as with batches sorted by length, is the script's.
    """
    own = max(_swing(before_s), _swing(after_s))
    shared = min(len(before_s), len(after_s))
    first, second = _blocks(before_s[:shared]), _blocks(after_s[:shared])
    if not (first and second) or 2 * shared < max(len(before_s), len(after_s)):
        return own
    return min(own, _spread(second[1] / first[1]))


def _swing(step_s: Floats) -> float:
    """One run's swing, leaving out a steady rise or fall, which is the script's."""
    if not (blocks := _blocks(step_s)):
        return 1.0
    pace_s, at = blocks[1], np.arange(len(blocks[1]))
    trend_s = np.polyval(np.polyfit(at, pace_s, 1), at)
    return min(_spread(pace_s), _spread(pace_s / trend_s) if trend_s.min() > 0 else math.inf)


def _spread(paces: Floats) -> float:
    """The ratio of slow paces to fast ones, less the chance that shows between neighbours."""
    logs = np.log(paces)
    fast, slow = np.percentile(logs, _SPREAD_PERCENTILES).tolist()
    stretches = logs[np.linspace(0, len(logs) - 1, min(len(logs), _MAX_STRETCHES)).astype(int)]
    by_chance = _CHANCE_SPREAD * float(np.median(np.abs(np.diff(stretches))))
    return math.exp(math.sqrt(max(0, (slow - fast) ** 2 - by_chance**2)))


def _blocks(step_s: Floats) -> tuple[Floats, Floats] | None:
    """Each block of steps' mean, and the pace of its stretch, which leaves out pauses."""
    if len(step_s) < _LEAST_BLOCKS * _IN_A_BLOCK:
        return None
    blocks = step_s[len(step_s) % _IN_A_BLOCK :].reshape(-1, _IN_A_BLOCK)
    pace_s = blocks.sum(axis=1) - blocks.max(axis=1)
    stretches = np.arange(len(blocks)) * min(len(blocks), _MAX_STRETCHES) // len(blocks)
    pace_s = np.bincount(stretches, pace_s) / np.bincount(stretches)
    return (blocks.mean(axis=1), pace_s[stretches]) if pace_s.min() > 0 else None


def _error_of(means: list[float]) -> float:
    shares = np.array(means) / np.mean(means) - 1
    squares = float(shares @ shares)
    # Batches that still resemble their neighbours count as fewer.
    alike = (
        min(max(0, float(shares[1:] @ shares[:-1]) / squares), _MAX_CORRELATION) if squares else 0
    )
    return math.sqrt(squares / (len(means) - 1) / len(means) * (1 + alike) / (1 - alike))


def interval(before: Estimate, after: Estimate) -> tuple[float, float] | None:
    """The 95% interval of the ratio of after to before."""
    if before.error is None or after.error is None:
        return None
    variance = before.error**2 + after.error**2
    spread = sum(x.error**4 / x.freedom for x in (before, after) if x.error)
    freedom = variance**2 / spread if spread else 1  # Welch's
    factor = math.exp(_T_95[max(x for x in _T_95 if x <= freedom + 1e-9)] * math.sqrt(variance))
    ratio = after.seconds / before.seconds
    return ratio / factor, ratio * factor
