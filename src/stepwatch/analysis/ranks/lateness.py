"""Which ranks the others wait for. In each step, the one that came last has waited least."""

import numpy as np
from numpy.typing import NDArray

from stepwatch.analysis.ranks.drift import could_be_drift
from stepwatch.analysis.ranks.grid import DEVIATIONS_A_MAD, Lateness, RankStepGrid
from stepwatch.analysis.ranks.summary import BOTH_PASSES
from stepwatch.analysis.run.loop import MODEL_WORK, Floats
from stepwatch.analysis.savings import WORTH_A_FINDING, saving
from stepwatch.store.rows import BACKWARD, FORWARD, SYNC

_MOST_OF_THE_LOSS = 0.6  # to late ranks, that the same ones must cause to be named
_AS_LATE = 0.5  # of the latest rank's lateness, from which another is named with it
_HARDLY_LATE = 0.25  # of some lateness, under which a step or a rank counts as on time
_MIN_LATE_STEPS = 3  # in a short run, chance puts most of the pauses of any rank on one of them
# Among many ranks, one that is always a little late stands out before it costs much.
_MANY = 8  # ranks, from which their spread is known
_FAR_OUT = 8.0  # standard deviations, which no healthy rank reaches even among thousands
_NOTICEABLE = 0.04  # of a step
_EARLIEST_ONSET = 0.1  # of the steps. Lateness that begins sooner is there from the start
_A_PAUSE = 0.5  # of the mean lateness, from which a step is one of those that hold it
_QUIET_GAPS = 2  # times the longest gap between pauses, that must come before an onset
_ONE_RANKS = 0.9  # of the loss, from which the lateness does not move between ranks
_SELDOM = 0.35  # of steps have another last rank. By chance it would be a half or more


def find_lateness(grid: RankStepGrid) -> Lateness | None:
    wait_s = grid.wait_s
    is_pair = len(wait_s) == 2
    usual_s = wait_s[::-1] if is_pair else np.median(wait_s, axis=0)  # a pair's is the other's
    late_s = usual_s - wait_s
    steady = _steady(grid, late_s)
    if steady and not (steady.may_be_drift and steady.main_phase is None):
        return steady
    moving = _moving(grid, late_s)
    return moving if moving and not moving.may_be_drift else steady or moving


def _steady(grid: RankStepGrid, late_s: NDArray[np.float32]) -> Lateness | None:
    """The lateness of ranks that come last again and again."""
    wait_s, mean_s = grid.wait_s, late_s.mean(axis=1, dtype=np.float64)
    order = np.argsort(-mean_s).tolist()
    if mean_s[order[0]] <= 0:
        return None
    is_late = mean_s >= _AS_LATE * mean_s[order[0]]
    rows = [row for row in order[: len(order) // 2] if is_late[row]]
    if is_late[order[len(rows)]]:  # most ranks take their turn
        return None
    series = late_s[order[0]].astype(np.float64)
    since = _onset(series)
    lead_s = np.delete(wait_s, rows, axis=0).min(axis=0) - wait_s[rows].min(axis=0)
    # Running like the other of a pair, it would still be the later one half of the time.
    saving_s = float((lead_s if len(order) == 2 else np.maximum(0, lead_s))[since:].sum())
    is_clear = saving_s >= _MOST_OF_THE_LOSS * float(late_s.max(axis=0)[since:].sum())
    spread_s = DEVIATIONS_A_MAD * float(np.median(np.abs(mean_s - np.median(mean_s))))
    is_far_out = len(order) >= _MANY and mean_s[rows[-1]] > _FAR_OUT * spread_s
    is_noticeable = series[since:].mean() >= _NOTICEABLE * grid.step_s[since:].mean()
    is_costly = saving_s >= WORTH_A_FINDING * grid.total_s
    is_regular = (series[since:] > _HARDLY_LATE * series[since:].mean()).sum() >= _MIN_LATE_STEPS
    if not (is_regular and ((is_clear and is_costly) or (is_far_out and is_noticeable))):
        return None

    typical = order[(len(rows) + len(order)) // 2]
    with np.errstate(invalid="ignore"):
        weights = np.bincount(grid.block[since:], minlength=grid.block_s.shape[1])
        others = np.delete(grid.block_s, rows, axis=0)
        extra_s = np.nan_to_num(grid.block_s[order[0]] - np.median(others, axis=0))
    phase_s = np.maximum(0, weights @ extra_s / weights.sum())
    phase_s[SYNC] = 0
    late = (np.median(np.delete(wait_s, rows, axis=0), axis=0) - wait_s[order[0]])[since:]
    share = saving(saving_s / grid.total_s)
    found = Lateness(rows, order[0], typical, since, late, phase_s, share)
    return found._replace(may_be_drift=not is_far_out and could_be_drift(grid, found))


def _onset(late_s: Floats) -> int:
    """The step from which on it is late, or 0 if it was from the start."""
    since = int(np.cumsum(late_s - late_s.mean() / 2).argmin()) + 1
    is_later = since / len(late_s) >= _EARLIEST_ONSET and len(late_s) - since >= _MIN_LATE_STEPS
    if not is_later or late_s[:since].mean() > _HARDLY_LATE * late_s[since:].mean():
        return 0
    # Before the first of several pauses lies no more than the usual gap between them.
    pauses = np.flatnonzero(late_s > _A_PAUSE * late_s[since:].mean())
    gaps = np.diff(pauses[pauses >= since])
    return since if len(gaps) and since > _QUIET_GAPS * gaps.max() else 0


def _moving(grid: RankStepGrid, late_s: NDArray[np.float32]) -> Lateness | None:
    """The lateness of whichever rank comes last, where that changes from step to step."""
    last, columns = late_s.argmax(axis=0), np.arange(len(grid.numbers))
    loss_s = late_s[last, columns].astype(np.float64)
    blamed_s = np.bincount(grid.blamed[last, columns], loss_s, BOTH_PASSES + 1)
    phase_s = blamed_s[:BOTH_PASSES].astype(np.float64)
    phase_s[[FORWARD, BACKWARD]] += blamed_s[BOTH_PASSES] / 2
    saving_s = phase_s.sum()
    if len(late_s) == 2:  # evening out a pair's work puts half of the difference on each
        saving_s -= phase_s[MODEL_WORK].sum() / 2
    by_rank_s = np.bincount(last, loss_s, len(late_s))
    if saving_s < WORTH_A_FINDING * grid.total_s or by_rank_s.max() > _ONE_RANKS * by_rank_s.sum():
        return None
    example, least = int(by_rank_s.argmax()), int(by_rank_s.argmin())
    typical = least if by_rank_s[least] < _HARDLY_LATE * by_rank_s[example] else example
    share = saving(saving_s / grid.total_s)
    found = Lateness([], example, typical, 0, loss_s, phase_s / len(columns), share)
    lasts = (np.diff(last) != 0).mean() < _SELDOM
    return found._replace(may_be_drift=bool(lasts) and could_be_drift(grid, found))
