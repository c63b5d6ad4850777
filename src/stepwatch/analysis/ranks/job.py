"""A run's ranks side by side, as the checks get them, and where a late one spends its time."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stepwatch.analysis.ranks.grid import Lateness, RankStepGrid, grid_of
from stepwatch.analysis.ranks.lateness import find_lateness
from stepwatch.analysis.ranks.position import RankPosition
from stepwatch.analysis.ranks.summary import RankSummary
from stepwatch.analysis.run.culprit import Culprit, find_culprit
from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.analysis.schema.parts import Finding, Status
from stepwatch.analysis.stacks import Stack

_FAR_MORE = 3  # times, which no difference between cores comes to


@dataclass(frozen=True)
class RankComparison:
    """The summaries of a job's ranks, their grid of steps, and which of them are late."""

    summaries: list[RankSummary]

    @cached_property
    def schemes(self) -> list[str]:
        return sorted({name for each in self.summaries for name in each.schemes})

    @cached_property
    def grid(self) -> RankStepGrid | None:
        return None if self.schemes else grid_of(self.summaries)

    @cached_property
    def lateness(self) -> Lateness | None:
        return find_lateness(self.grid) if self.grid else None

    @cached_property
    def missing(self) -> list[int]:
        size = max((each.world_size for each in self.summaries), default=1)
        return sorted(set(range(size)) - {each.rank for each in self.summaries}) if size > 1 else []

    def telling_ranks(self, count: int) -> set[int]:
        """The ranks to look at closely: a late one, a typical one, and others from all over."""
        ranks = sorted(each.rank for each in self.summaries)
        chosen = set(ranks[:: -(-len(ranks) // count) or 1])
        if self.grid and (late := self.lateness):
            chosen |= {self.grid.summaries[row].rank for row in (late.example, late.typical)}
        return chosen


class RecordedJob(NamedTuple):
    """A run's ranks side by side, step by step."""

    grid: RankStepGrid
    loops: list[LoopData]  # of the ranks that were read in full
    has_every_rank: bool
    lateness: Lateness | None  # unless uneven cores would explain it
    reason: Finding | None  # for that, among the late rank's own findings


class UnfinishedJob(NamedTuple):
    """Where each rank's latest process stands, in a run that is not complete."""

    positions: list[RankPosition]
    status: Status


def late_code(grid: RankStepGrid, late: Lateness, loops: list[LoopData]) -> Culprit | None:
    """The late rank's function that takes most beyond what it takes on a typical rank."""
    (example, typical), phase = _example_and_typical(grid, late, loops), late.main_phase
    if not example or phase is None:
        return None
    late_s = _by_function(example, phase)
    usual_s = _by_function(typical, phase) if typical and typical is not example else {}
    extra_s = {key: seconds - usual_s.get(key, 0) for key, seconds in late_s.items()}
    samples, in_phase = example.samples, example.samples.in_phases(phase)
    key = max(extra_s, key=extra_s.__getitem__, default=None)
    if key and extra_s[key] >= sum(each for each in extra_s.values() if each > 0) / 2:
        in_phase &= samples.where(lambda stack: _innermost(stack) == key)
    return find_culprit(samples, in_phase, lambda stack: stack.under_trainer)


def has_work_of_its_own(grid: RankStepGrid, late: Lateness, loops: list[LoopData]) -> bool:
    """Whether most of its extra time is in functions that a typical rank hardly runs."""
    example, typical = _example_and_typical(grid, late, loops)
    if not (example and typical) or late.main_phase is None:
        return False
    late_s, usual_s = (_by_function(each, late.main_phase) for each in (example, typical))
    own_s = sum(x for key, x in late_s.items() if x > _FAR_MORE * usual_s.get(key, 0))
    return own_s > late.saving_share * example.loop.wall_s / 2


def _example_and_typical(
    grid: RankStepGrid, late: Lateness, loops: list[LoopData]
) -> list[LoopData | None]:
    return [
        max(
            (x for x in loops if x.process.info.rank == grid.summaries[row].rank),
            key=lambda each: each.loop.wall_s,
            default=None,
        )
        for row in (late.example, late.typical)
    ]


def _by_function(data: LoopData, phase: int) -> dict[Hashable, float]:
    return data.samples.seconds_by(_innermost, data.samples.in_phases(phase))


def _innermost(stack: Stack) -> Hashable | None:
    own = stack.under_trainer.own
    return (own[-1].function.qualified_name, own[-1].function.line) if own else ()
