"""Telling a slower machine from slower code.

A busy machine slows all that computes by about the same factor, and may do so for a whole run.
"""

import math

import numpy as np

from stepwatch.analysis.comparing.estimates import swing
from stepwatch.analysis.comparing.sides import Costs, Measured

FEW_STEPS = 10
_SUBSTANTIAL = 0.05  # of a step


class Machine:
    def __init__(self, before: Measured, after: Measured) -> None:
        self._before, self._after = before, after
        self._old, self._new = (each.tables.get("phases", {}) for each in (before, after))
        self._ratios = _ratios(self._old, self._new)
        self._swing = max(swing(before.step_s), swing(after.step_s))
        # A machine can also stop a single step for any time.
        self._one_off_s = float(after.step_s.max() - np.median(after.step_s)) / len(after.step_s)

    def part_of(self, ratio: float) -> float:
        """The factor of a step's change that all phases share, as far as the pace has swung."""
        if len(self._ratios) < 2 or not self._new:
            return 1.0
        scale = ratio * float(sum(self._old.values()) / sum(self._new.values()))
        if ratio > 1:
            return min(max(1, self._ratios[0] * scale), ratio, self._swing)
        return max(min(1, self._ratios[-1] * scale), ratio, 1 / self._swing)

    @property
    def pace(self) -> float:
        """Its ratio, if at most one phase has slowed by itself. Two others must bear that out."""
        if len(self._ratios) < 3:
            return 1.0
        return min(max(self._ratios[-2], 1 / self._swing), self._swing)

    def own_slowdown(self) -> float:
        """The share that it can't explain, however unevenly that comes.

        The second most slowed part bounds what it did.
        """
        before, after = self._before, self._after
        old, new = (
            (before.parts, after.parts) if before.parts and after.parts else (self._old, self._new)
        )
        if not old or len(after.step_s) < FEW_STEPS:
            return 0.0
        machine = max(1.0, ratios[-2:][0]) if (ratios := _ratios(old, new)) else math.inf
        return (sum(new.values()) - self._one_off_s) / (machine * sum(old.values())) - 1

    def hidden_slowdown(self) -> float:
        """The share that one phase added, while a faster machine made up for it."""
        if self.pace >= 1 or not self._new or len(self._after.step_s) < FEW_STEPS:
            return 0.0
        old_s = sum(self._old.values())
        grown_s = max(seconds - self._old.get(key, 0) for key, seconds in self._new.items())
        added_s = min(grown_s, sum(self._new.values()) / self.pace - old_s)
        return (added_s - self._one_off_s) / old_s


def _ratios(old: Costs, new: Costs) -> list[float]:
    """Of the substantial parts, the least first."""
    least_s = _SUBSTANTIAL * sum(old.values())
    return sorted(float(new.get(key, 0) / x) for key, x in old.items() if x >= least_s > 0)
