"""How the ranks' work and waiting are distributed."""

import numpy as np

from stepwatch.analysis.across.grid import Grid
from stepwatch.analysis.loop import Floats
from stepwatch.analysis.run_report import Outlier, Quantiles, RankSpread

_FAR_OUT, _NOTICEABLE, _MAX_OUTLIERS = 4.0, 0.03, 32


def each_rank(grid: Grid) -> list[Outlier]:
    """The one with the most work first."""
    sync_s = grid.wait_s.mean(axis=1, dtype=np.float64)
    weights = np.bincount(grid.block, minlength=grid.block_s.shape[1]) / len(grid.block)
    work_s = np.maximum(0, np.nan_to_num(grid.block_s.sum(axis=2)) @ weights - sync_s)
    return [
        Outlier(grid.digests[x].rank, grid.digests[x].host, float(work_s[x]), float(sync_s[x]))
        for x in np.argsort(-work_s).tolist()
    ]


def spread_of(grid: Grid) -> RankSpread:
    ranks = each_rank(grid)
    work_s, sync_s = np.array([(each.work_s, each.sync_s) for each in ranks]).T
    usual_s = float(np.quantile(work_s, 0.5, method="lower"))
    spread_s = 1.48 * float(np.quantile(np.abs(work_s - usual_s), 0.5, method="lower"))
    least_s = max(_FAR_OUT * spread_s, _NOTICEABLE * usual_s)
    return RankSpread(
        hosts=len({each.host for each in ranks}),
        work_s=_quantiles(work_s),
        sync_s=_quantiles(sync_s),
        outliers=[each for each in ranks[:_MAX_OUTLIERS] if each.work_s - usual_s > least_s],
    )


def _quantiles(values: Floats) -> Quantiles:
    return Quantiles(*np.quantile(values, [0, 0.5, 0.95, 1]).tolist())
