"""What the findings across ranks share."""

from __future__ import annotations

from statistics import fmean
from typing import TYPE_CHECKING

from stepwatch.analysis.traces.ranks import Matching

if TYPE_CHECKING:
    from stepwatch.analysis.traces.summary import Reduced


class Job:
    def __init__(self, traces: list[Reduced], matching: Matching) -> None:
        self.traces = [each for each in traces if not each.not_judged]
        self.matches = matching.matches
        ranks = matching.ranks
        members = [each for each in self.traces if each.summary.rank in ranks]
        self.has_every_rank = bool(members) and all(
            len(ranks) >= (each.world_size or 0) for each in members
        )
        self.has_unmatched = bool(matching.unmatched)

        # Ranks start their profilers at different moments, which a trace's first step pays for.
        firsts = {x.summary.step_phases[0].number for x in members if x.summary.steps > 1}
        self.steady_matches = [each for each in self.matches if each.series.step not in firsts]
        self.has_left_out_a_start = bool(firsts and self.steady_matches)
        if not self.steady_matches:
            self.steady_matches, firsts = self.matches, set()
        step_s: dict[int | None, list[float]] = {}
        for each in members:
            # A device can go on working long after the host's steps have ended.
            stretch = max(1.0, each.wall_s / (each.summary.loop_s or each.wall_s))
            for step in each.summary.step_phases:
                if step.number not in firsts:
                    step_s.setdefault(step.number, []).append(step.total_s * stretch)
            if not each.summary.steps:
                step_s.setdefault(None, []).append(each.wall_s)
        self.steady_steps = len(step_s.keys() - {None})
        self.steady_s = sum(map(fmean, step_s.values())) or float("inf")
