"""What the findings across ranks share."""

from __future__ import annotations

from collections.abc import Callable
from statistics import fmean
from typing import TYPE_CHECKING

from stepwatch.analysis.traces.ranks import Match
from stepwatch.traces.columns import Ints

if TYPE_CHECKING:
    from stepwatch.analysis.traces.summary import Reduced

_STEPS_TO_SPARE_ONE = 3


class Job:
    def __init__(self, traces: list[Reduced], matches: list[Match]) -> None:
        self.traces = [each for each in traces if not each.not_judged]
        self.matches = matches
        self._ranks = {rank for each in matches for rank in each.ranks.tolist()}
        members = [each for each in self.traces if each.summary.rank in self._ranks]
        self.has_every_rank = bool(members) and all(
            len(self._ranks) >= (each.world_size or 0) for each in members
        )

        # Ranks start their profilers at different moments, which a trace's first step pays for.
        first_steps = {
            each.summary.step_phases[0].number
            for each in members
            if each.summary.steps >= _STEPS_TO_SPARE_ONE
        }
        self.steady_matches = [each for each in matches if each.series.step not in first_steps]
        numbers = {each.series.step for each in self.steady_matches}
        step_s: dict[int | None, list[float]] = {}
        for each in members:
            stretch = each.wall_s / (each.summary.loop_s or each.wall_s)
            for step in each.summary.step_phases:
                step_s.setdefault(step.number, []).append(step.total_s * max(1.0, stretch))
            if not each.summary.steps:
                step_s.setdefault(None, []).append(each.wall_s)
        self.steady_steps = len(numbers - {None})
        self.steady_s = sum(fmean(step_s[number]) for number in numbers) or float("inf")

    def for_a_rank_s(self, matches: list[Match], time_ns: Callable[[Match], Ints]) -> float:
        total_ns = sum(int(time_ns(each).sum()) * len(each.ranks) for each in matches)
        return total_ns / 1e9 / max(1, len(self._ranks))
