"""Ranks against steps."""

import numpy as np
from numpy.typing import NDArray

from stepwatch.analysis.views.view import Heat, HeatLayer

_MAX_CELLS, _MAX_COLUMNS = 100_000, 400
_LEAST_RANGE = 0.1  # of a step, so that noise does not get the strongest colour


def heat_of(
    ranks: list[int],
    hosts: list[str],
    numbers: NDArray[np.intp],
    work_s: NDArray[np.float32],
    wait_s: NDArray[np.float32],
) -> Heat:
    """The two arrays have a row for each rank, and a column for each of the steps `numbers`."""
    columns = max(1, min(len(numbers), _MAX_COLUMNS, _MAX_CELLS // len(ranks)))
    edges = np.arange(columns + 1) * len(numbers) // columns
    work_s, wait_s = (
        (np.add.reduceat(each, edges[:-1], axis=1) / np.diff(edges)).astype("<f4")
        for each in (work_s, wait_s)
    )
    least_s = _LEAST_RANGE * float(np.median(work_s + wait_s))

    def layer(title: str, mean_s: NDArray[np.float32]) -> HeatLayer:
        low_s, high_s = np.percentile(mean_s, [2, 99.5]).tolist()
        highest_rank_s = float(np.median(mean_s, axis=1).max())
        return HeatLayer(
            title, low_s, max(high_s, highest_rank_s, low_s + least_s), mean_s.tobytes()
        )

    steps = zip(numbers[edges[:-1]].tolist(), numbers[edges[1:] - 1].tolist(), strict=True)
    return Heat(ranks, hosts, list(steps), [layer("Work", work_s), layer("Waiting", wait_s)])
