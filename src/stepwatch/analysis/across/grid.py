"""Ranks against steps. They are aligned by the step's number, and no clocks are compared."""

from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwatch.analysis.across.digest import BLOCKS, Digest, LoopDigest, kept_steps
from stepwatch.analysis.loop import Floats
from stepwatch.store.rows import SYNC

_MIN_STEPS = 8


@dataclass(frozen=True)
class Grid:
    digests: list[Digest]  # a row each
    numbers: NDArray[np.intp]  # of the columns' steps
    wait_s: NDArray[np.float32]
    work_s: NDArray[np.float32]
    blamed: NDArray[np.uint8]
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
        """With the steps between its columns, which were not timed on a device or not kept."""
        return float(self.step_s.mean() * (self.numbers[-1] - self.numbers[0] + 1))


def grid_of(digests: list[Digest]) -> Grid | None:
    """Of the ranks whose files go about as far as the others'. None if too little is left."""
    if len({each.rank for each in digests}) < max(2, len(digests)):
        return None
    typical = median(each.steps.count for each in digests)
    digests = [each for each in digests if each.loops and each.steps.count >= 0.75 * typical]
    if len(digests) < 2:
        return None
    # From the last, since an attempt can fail before some ranks have taken a step.
    shared = min(len(each.loops) for each in digests)
    shared = shared if all(len(each.loops) == shared for each in digests) else 1
    parts, done = list[tuple[Any, ...]](), digests[0].loops[-shared].first
    for index in range(-shared, 0):
        loops = [each.loops[index] for each in digests]
        parts.append(_aligned(loops, done, len(parts)))
        done += min(loop.count for loop in loops)
    numbers, wait_s, work_s, blamed, step_s, block = (
        np.concatenate(columns, axis=-1) for columns in zip(*parts, strict=True)
    )
    if len(numbers) < _MIN_STEPS or not step_s.sum() > 0:
        return None
    block_s = np.array(
        [np.concatenate([x.block_s for x in each.loops[-shared:]]) for each in digests]
    )
    is_sampled = any(loop.is_sampled for each in digests for loop in each.loops)
    return Grid(digests, numbers, wait_s, work_s, blamed, step_s, block_s, block, is_sampled)


def _aligned(loops: list[LoopDigest], done: int, index: int) -> tuple[Any, ...]:
    # The last step's wait may be for ranks that were already leaving.
    count, stride = min(loop.count for loop in loops) - 1, max(loop.stride for loop in loops)
    numbers = kept_steps(count, stride)
    places = {x: np.searchsorted(kept_steps(count, x), numbers) for x in {y.stride for y in loops}}
    wait_s = np.array([loop.wait_s[places[loop.stride]] for loop in loops])
    is_known = ~np.isnan(wait_s).any(axis=0)
    blamed = np.array([loop.blamed[places[loop.stride]][is_known] for loop in loops])
    work_s = np.array([loop.total_s[places[loop.stride]][is_known] for loop in loops])
    step_s = work_s[:: len(loops) // 8 + 1].mean(axis=0, dtype=np.float64)
    work_s -= (wait_s := wait_s[:, is_known])
    block = index * BLOCKS + numbers[is_known] * BLOCKS // (count + 1)
    return numbers[is_known] + done, wait_s, work_s, blamed, step_s, block
