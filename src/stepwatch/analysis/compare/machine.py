"""Tells a slower machine from slower code, when two runs are compared.

A busy machine slows all that computes by about the same factor, and may do so for a whole run.
"""

import math

import numpy as np

from stepwatch.analysis.compare.estimates import swing
from stepwatch.analysis.compare.sides import Costs, MeasuredSide

FEW_STEPS = 10  # with fewer, the noise of a run is a guess
_SUBSTANTIAL = 0.05  # of a step, from which a part's ratio says something about the machine
_SUBSTANTIAL_TOGETHER = 0.03  # of a step, from which the smaller parts count as one
_ENOUGH_PARTS = 3  # one that the code may have changed, and two to show the machine's pace
_BEYOND_THE_SWING = 1.15  # as neither run need have met the machine's extremes
_WORTH_ITS_PRICE = 2  # times what a phase grew. A step that gained more has probably traded for it


class MachineEffect:
    """How much of the change between two runs the machine may have caused."""

    def __init__(self, before: MeasuredSide, after: MeasuredSide) -> None:
        self._before, self._after = before, after
        self._old, self._new = (each.tables.get(each.paced_by, {}) for each in (before, after))
        self._ratios = _ratios(self._old, self._new)
        self.swing = swing(*(x.step_s if x.work_s is None else x.work_s for x in (before, after)))
        self.can_be_told = len(self._ratios) > 1
        # A machine can also stop a single step for any time.
        self._one_off_s = float(after.step_s.max() - np.median(after.step_s)) / len(after.step_s)

    def part_of(self, ratio: float) -> float:
        """The factor of a step's change that all phases share, as far as the pace has swung."""
        if not (self.can_be_told and self._new):
            return 1.0
        scale = ratio * float(sum(self._old.values()) / sum(self._new.values()))
        on_host = ratio - self._in_kernels()
        if ratio > 1:
            return min(max(1, min(self._ratios[0] * scale, on_host)), ratio, self.swing)
        return max(min(1, max(self._ratios[-1] * scale, on_host)), ratio, 1 / self.swing)

    def _in_kernels(self) -> float:
        """The share of a step that kernels added, which a busy host does not explain."""
        old, new = (sum(x.tables.get("kernels", {}).values()) for x in (self._before, self._after))
        return (new - old) / sum(self._old.values()) if old and new else 0.0

    @property
    def pace(self) -> float:
        """How many times slower the machine ran, if at most one phase has slowed by itself.

        Two other phases must bear that out.
        """
        if len(self._ratios) < _ENOUGH_PARTS:
            return 1.0
        if self._ratios[-2] * self.swing * _BEYOND_THE_SWING < 1:  # the code's gain, then
            return 1.0
        return min(max(self._ratios[-2], 1 / self.swing), self.swing)

    def own_slowdown(self) -> float:
        """The slowdown that the machine can't explain, however unevenly it comes.

        The second most slowed part bounds what the machine did.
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
        old_s, new_s = sum(self._old.values()), sum(self._new.values())
        grown_s = max(seconds - self._old.get(key, 0) for key, seconds in self._new.items())
        if old_s - new_s > _WORTH_ITS_PRICE * grown_s:  # as with mixed precision
            return 0.0
        added_s = min(grown_s, new_s / self.pace - old_s)
        return (added_s - self._one_off_s) / old_s


def _ratios(old: Costs, new: Costs) -> list[float]:
    """After over before for each substantial part, the least first.

    Where those are few, the rest count as one.
    """
    total_s = sum(old.values())
    large = [key for key, seconds in old.items() if seconds >= _SUBSTANTIAL * total_s > 0]
    groups, rest = [[key] for key in large], [key for key in old if key not in large]
    if len(large) < _ENOUGH_PARTS and sum(old[x] for x in rest) > _SUBSTANTIAL_TOGETHER * total_s:
        groups.append(rest)
    return sorted(
        float(sum(new.get(x, 0) for x in keys) / sum(old[x] for x in keys)) for keys in groups
    )
