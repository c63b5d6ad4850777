"""Ranks against steps. They are aligned by the step's number, and no clocks are compared."""

from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwatch.analysis.ranks.summary import BLOCKS, LoopSummary, RankSummary, kept_steps
from stepwatch.analysis.run.loop import Floats
from stepwatch.analysis.schema.run import Outlier, Quantiles, RankSpread
from stepwatch.store.rows import BACKWARD, FORWARD, SYNC

DEVIATIONS_A_MAD = 1.48  # a normal distribution's standard deviation, in median absolute ones
_MIN_STEPS = 8  # that all ranks share. In fewer, one pause decides who is late
_NEARLY_AS_FAR = 0.75  # of the usual count of steps. A shorter file would cut all others short
_RANKS_FOR_A_STEP = 8  # whose mean is a step's time, which is nearly the same on all
# A rank is listed as an outlier if its work is beyond the others' spread, and by enough to matter.
_FAR_OUT = 4.0  # standard deviations
_NOTICEABLE = 0.03  # of the usual work
_MAX_OUTLIERS = 32  # so that the report on a large job stays small
# Both passes are slower if each has a good part of the lateness, and together they have most.
_IN_EACH_PASS, _IN_BOTH_PASSES = 0.2, 0.6


@dataclass(frozen=True)
class RankStepGrid:
    """Each rank's waiting and work in the steps that all share: a row a rank, a column a step."""

    summaries: list[RankSummary]  # a row each
    numbers: NDArray[np.intp]  # of the columns' steps
    wait_s: NDArray[np.float32]
    work_s: NDArray[np.float32]
    blamed: NDArray[np.uint8]  # the phase that was most above its usual time
    step_s: Floats  # of a typical rank
    block_s: Floats  # by rank, part of the run and phase
    block: NDArray[np.intp]  # of each column
    is_sampled: bool = False  # only the steps that were timed on devices are columns

    @property
    def total_s(self) -> float:
        """What waiting is a share of. A sample may hold more than its part of the rare pauses."""
        total_s, waited_s = float(self.step_s.sum()), float(self.wait_s.mean(axis=0).sum())
        all_s = np.nansum(self.block_s, axis=(0, 1))
        if self.is_sampled and waited_s > 0 and all_s[SYNC] > 0:
            return waited_s * float(all_s.sum() / all_s[SYNC])
        return total_s

    @property
    def spanned_s(self) -> float:
        """The time from its first step to its last, with those that were not timed or not kept."""
        return float(self.step_s.mean() * (self.numbers[-1] - self.numbers[0] + 1))


class Lateness(NamedTuple):
    """The ranks that keep the others waiting: by how much, since when, and in which phases."""

    rows: list[int]  # of the grid, the latest first. None of them, if it moves between ranks
    example: int  # a row that shows the cause
    typical: int  # and one that does not
    since: int  # a column
    late_s: Floats  # in each step from there on, against the median of the other ranks
    phase_s: Floats  # what each phase adds to `late_s`
    saving_share: float
    may_be_drift: bool = False  # cores of uneven speed would give the same times

    @property
    def main_phase(self) -> int | None:
        """None where both passes are slower, as on a slow device or with larger batches."""
        passes_s, total_s = self.phase_s[[FORWARD, BACKWARD]], self.phase_s.sum()
        is_both = (
            passes_s.min() > _IN_EACH_PASS * total_s and passes_s.sum() > _IN_BOTH_PASSES * total_s
        )
        return None if is_both else int(self.phase_s.argmax())


def grid_of(summaries: list[RankSummary]) -> RankStepGrid | None:
    """The grid of the ranks whose files go about as far as the rest. None if too little is left."""
    if len({each.rank for each in summaries}) < max(2, len(summaries)):
        return None
    typical = median(each.steps.count for each in summaries)
    summaries = [
        each for each in summaries if each.loops and each.steps.count >= _NEARLY_AS_FAR * typical
    ]
    if len(summaries) < 2:
        return None
    # From the last, since an attempt can fail before some ranks have taken a step.
    shared = min(len(each.loops) for each in summaries)
    shared = shared if all(len(each.loops) == shared for each in summaries) else 1
    parts, done = list[tuple[Any, ...]](), summaries[0].loops[-shared].first
    for index in range(-shared, 0):
        loops = [each.loops[index] for each in summaries]
        parts.append(_aligned(loops, done, len(parts)))
        done += min(loop.count for loop in loops)
    numbers, wait_s, work_s, blamed, step_s, block = (
        np.concatenate(columns, axis=-1) for columns in zip(*parts, strict=True)
    )
    if len(numbers) < _MIN_STEPS or not step_s.sum() > 0:
        return None
    block_s = np.array(
        [np.concatenate([x.block_s for x in each.loops[-shared:]]) for each in summaries]
    )
    is_sampled = any(loop.is_sampled for each in summaries for loop in each.loops)
    return RankStepGrid(
        summaries, numbers, wait_s, work_s, blamed, step_s, block_s, block, is_sampled
    )


def _aligned(loops: list[LoopSummary], done: int, index: int) -> tuple[Any, ...]:
    # The last step's wait may be for ranks that were already leaving.
    count, stride = min(loop.count for loop in loops) - 1, max(loop.stride for loop in loops)
    numbers = kept_steps(count, stride)
    places = {x: np.searchsorted(kept_steps(count, x), numbers) for x in {y.stride for y in loops}}
    wait_s = np.array([loop.wait_s[places[loop.stride]] for loop in loops])
    is_known = ~np.isnan(wait_s).any(axis=0)
    blamed = np.array([loop.blamed[places[loop.stride]][is_known] for loop in loops])
    work_s = np.array([loop.total_s[places[loop.stride]][is_known] for loop in loops])
    step_s = work_s[:: len(loops) // _RANKS_FOR_A_STEP + 1].mean(axis=0, dtype=np.float64)
    work_s -= (wait_s := wait_s[:, is_known])
    block = index * BLOCKS + numbers[is_known] * BLOCKS // (count + 1)
    return numbers[is_known] + done, wait_s, work_s, blamed, step_s, block


def each_rank(grid: RankStepGrid) -> list[Outlier]:
    """Every rank's work and waiting in a step, the one with the most work first."""
    sync_s = grid.wait_s.mean(axis=1, dtype=np.float64)
    weights = np.bincount(grid.block, minlength=grid.block_s.shape[1]) / len(grid.block)
    work_s = np.maximum(0, np.nan_to_num(grid.block_s.sum(axis=2)) @ weights - sync_s)
    return [
        Outlier(grid.summaries[x].rank, grid.summaries[x].host, float(work_s[x]), float(sync_s[x]))
        for x in np.argsort(-work_s).tolist()
    ]


def spread_of(grid: RankStepGrid) -> RankSpread:
    ranks = each_rank(grid)
    work_s, sync_s = np.array([(each.work_s, each.sync_s) for each in ranks]).T
    usual_s = float(np.quantile(work_s, 0.5, method="lower"))
    spread_s = DEVIATIONS_A_MAD * float(np.quantile(np.abs(work_s - usual_s), 0.5, method="lower"))
    least_s = max(_FAR_OUT * spread_s, _NOTICEABLE * usual_s)
    return RankSpread(
        hosts=len({each.host for each in ranks}),
        work_s=_quantiles(work_s),
        sync_s=_quantiles(sync_s),
        outliers=[each for each in ranks[:_MAX_OUTLIERS] if each.work_s - usual_s > least_s],
    )


def _quantiles(values: Floats) -> Quantiles:
    return Quantiles(*np.quantile(values, [0, 0.5, 0.95, 1]).tolist())
