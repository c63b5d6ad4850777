"""Whether uneven cores could explain a rank's slower model, judged by what they did in this run.

A core that is shared with another job slows down for a while, and so does all that runs on it.
"""

import numpy as np

from stepwatch.analysis.ranks.grid import Lateness, RankStepGrid
from stepwatch.analysis.run.loop import Floats, Mask
from stepwatch.store.rows import BACKWARD, FORWARD, OPTIMIZER
from stepwatch.system.units import duration

# A core that is slow all through a run does not show for how long that goes on, and nor does a run
# with no readings. This must be less than the steps of the 30 s that `top` looks at.
_UNMEASURED_DRIFT_S = 25.0
_SHARED_CORE = 1.0  # what it adds to the passes, at most: with another job on it, half is left
_MIN_READINGS = 5  # of a rank's reference work, for their spread to mean anything
_USUAL_RANGE = (0.1, 0.9)  # quantiles, which leave out a single pause
_BEYOND_THE_CORES = 3  # times their unevenness, since some work suffers more from it than other
_SPELLS = 10  # that a run must have room for, for slow spells to even out between ranks
_OPTIMIZER_SUFFERS = 0.5  # of what the passes do on a slow core, at least
_PASSES = [FORWARD, BACKWARD]


def could_be_drift(grid: RankStepGrid, late: Lateness) -> bool:
    if late.main_phase not in (None, *_PASSES):
        return False
    if grid.summaries[late.example].runs_behind:  # its device sets the pace, and no core
        return False
    late_s, passes_s, queued_s = float(late.late_s.mean()), _passes_s(grid, late), 0.0
    if _is_measured(grid, late):
        unevenness = _unevenness(grid, late)
        if unevenness is not None and late_s > _BEYOND_THE_CORES * unevenness * passes_s:
            return False
        queued_s = max(0.0, _queued_s(grid, late.example) - _queued_s(grid, late.typical))
    is_in_reach = late_s <= _SHARED_CORE * passes_s + queued_s
    return is_in_reach and grid.spanned_s < _needed_s(grid, late)


def drift_note(grid: RankStepGrid, late: Lateness) -> str:
    """What is said in place of a finding, where uneven cores could be the cause."""
    who = f"rank {grid.summaries[late.example].rank}" if len(late.rows) == 1 else "some ranks"
    reason = "Over so short a time, uneven cores do that too"
    if (length_s := _needed_s(grid, late)) > _UNMEASURED_DRIFT_S:
        spell = duration(_longest_spell_s(grid, late))
        reason = f"Uneven cores do that too, and here some were slow for {spell} at a time"
    return (
        f"The model ran slower on {who}, which cost {late.saving_share:.0%} of the loop. {reason}. "
        f"Record {length_s:,.0f} s of steps to tell."
    )


def _is_measured(grid: RankStepGrid, late: Lateness) -> bool:
    rows = late.example, late.typical
    return all(len(grid.summaries[row].reference_s) >= _MIN_READINGS for row in rows)


def _needed_s(grid: RankStepGrid, late: Lateness) -> float:
    """How long a run must be for a slow core to count against its rank."""
    return max(_UNMEASURED_DRIFT_S, _SPELLS * _longest_spell_s(grid, late))


def _longest_spell_s(grid: RankStepGrid, late: Lateness) -> float:
    """For how long another rank's core was at least half as slow, and then or before was not."""
    passes_s = _passes_s(grid, late)
    if not (_is_measured(grid, late) and passes_s > 0):
        return 0.0
    blocks = np.unique(grid.block)
    block_s, least = grid.block_s[:, blocks], float(late.late_s.mean()) / passes_s / 2
    # Larger batches slow the passes alone.
    is_slow = _is_slower(block_s[:, :, _PASSES].sum(axis=2), least)
    is_slow &= _is_slower(block_s[:, :, OPTIMIZER], _OPTIMIZER_SUFFERS * least)
    is_slow[late.rows] = False
    is_slow[is_slow.all(axis=1)] = False
    lengths_s = np.bincount(grid.block, grid.step_s)[blocks] * grid.spanned_s / grid.step_s.sum()
    spell_s, longest_s = np.zeros(len(is_slow)), 0.0
    for slow_ranks, length_s in zip(is_slow.T, lengths_s, strict=True):
        spell_s = (spell_s + length_s) * slow_ranks
        longest_s = max(longest_s, float(spell_s.max()))
    return longest_s


def _is_slower(times_s: Floats, share: float) -> Mask:
    """By rank and block: whether it took that much longer than the median, or a pair's other."""
    return times_s > (1 + share) * np.quantile(times_s, 0.5, axis=0, method="lower")


def _unevenness(grid: RankStepGrid, late: Lateness) -> float | None:
    """The most that the two ranks' cores were seen to differ or wander, as a share of the work.

    Each of its signs can miss a kind of sharing, so it is None unless all were recorded.
    """
    rows = [late.example, late.typical]
    block_s = grid.block_s[rows][:, np.unique(grid.block[late.since :])]
    passes_s = block_s[:, :, _PASSES].sum(axis=2)
    # The same work on every rank whatever its batch, and done on the very cores in question.
    optimizer_s = block_s[:, :, OPTIMIZER].mean(axis=1)
    is_known = all(grid.summaries[row].queued_share is not None for row in rows)
    if not (is_known and optimizer_s.min() > 0 and passes_s.min() > 0):
        return None
    return max(
        float(optimizer_s.max() / optimizer_s.min()) - 1,
        _spread(np.concatenate([grid.summaries[row].reference_s for row in rows])),
        *map(_spread, passes_s),
        _queued_s(grid, late.example) / float(passes_s[1].mean()),
    )


def _spread(times_s: Floats) -> float:
    low_s, high_s = np.quantile(times_s, _USUAL_RANGE)
    return float(high_s / low_s) - 1


def _passes_s(grid: RankStepGrid, late: Lateness) -> float:
    """In a typical rank's step."""
    return float(grid.block_s[late.typical][grid.block][:, _PASSES].sum(axis=1).mean())


def _queued_s(grid: RankStepGrid, row: int) -> float:
    """How long a rank's training thread waits for a core in a step."""
    return (grid.summaries[row].queued_share or 0.0) * float(grid.step_s.mean())
