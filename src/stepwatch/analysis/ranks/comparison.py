"""All ranks' summaries side by side, with what follows from them worked out once."""

from dataclasses import dataclass
from functools import cached_property

from stepwatch.analysis.ranks.grid import RankStepGrid, grid_of
from stepwatch.analysis.ranks.lateness import Lateness, find_lateness
from stepwatch.analysis.ranks.summary import RankSummary


@dataclass(frozen=True)
class RankComparison:
    """The summaries of a job's ranks, their grid of steps, and which of them are late."""

    digests: list[RankSummary]

    @cached_property
    def schemes(self) -> list[str]:
        return sorted({name for each in self.digests for name in each.schemes})

    @cached_property
    def grid(self) -> RankStepGrid | None:
        return None if self.schemes else grid_of(self.digests)

    @cached_property
    def lateness(self) -> Lateness | None:
        return find_lateness(self.grid) if self.grid else None

    @cached_property
    def missing(self) -> list[int]:
        size = max((each.world_size for each in self.digests), default=1)
        return sorted(set(range(size)) - {each.rank for each in self.digests}) if size > 1 else []

    def telling_ranks(self, count: int) -> set[int]:
        """The ranks to look at closely: a late one, a typical one, and others from all over."""
        ranks = sorted(each.rank for each in self.digests)
        chosen = set(ranks[:: -(-len(ranks) // count) or 1])
        if self.grid and (late := self.lateness):
            chosen |= {self.grid.digests[row].rank for row in (late.example, late.typical)}
        return chosen
