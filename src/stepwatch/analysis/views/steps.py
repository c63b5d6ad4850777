"""Every step's phases, in levels of ever larger groups, each of which keeps its slowest step."""

from collections.abc import Callable
from typing import Final

import numpy as np
from numpy.typing import NDArray

from stepwatch.analysis.run.loop import Mask
from stepwatch.analysis.views.view import Heat, HeatLayer, Level, StepDetail, StepsChart
from stepwatch.store.rows import PHASES

MAX_SINGLE_STEPS: Final = 16384  # in all of a page's tracks
_COARSEST, _FACTOR = 48, 2
_LISTED, _MAX_RANGES = 8, 200


def steps_view(
    phase_s: NDArray[np.float32],
    left_out: dict[str, Mask],
    detail_of: Callable[[int], StepDetail],
    share: float,
    numbers: list[int] | None = None,
) -> StepsChart:
    """`share` is of the room that a page has for steps."""
    count, used = len(phase_s), np.flatnonzero(phase_s.max(axis=0) > 0)
    phase_s = np.ascontiguousarray(phase_s[:, used], "<f4")
    total_s = np.einsum("ij->i", phase_s)
    is_usual = ~np.logical_or.reduce([np.zeros(count, bool), *left_out.values()])
    usual = np.flatnonzero(is_usual) if is_usual.any() else np.arange(count)
    median_s, high_s = np.percentile(total_s[usual], [50, 98]).tolist()
    slowest = usual[_largest(total_s[usual], max(_LISTED, round(64 * share)))].tolist()
    spikes = usual[total_s[usual] > 2 * median_s][: max(_LISTED, round(64 * share))].tolist()
    detailed = {*slowest, *spikes, *range(min(count, 10)), *_largest(total_s, _LISTED).tolist()}
    return StepsChart(
        count=count,
        numbers=numbers or [],
        phases=[PHASES[phase] for phase in used],
        levels=_levels(phase_s, total_s, round(MAX_SINGLE_STEPS * share)),
        median_s=median_s,
        usual_top_s=max(1.25 * high_s, 1.5 * median_s),
        left_out=[(*x, why) for why, mask in left_out.items() for x in _ranges(mask)],
        slowest=slowest[:_LISTED],
        details=[detail_of(index) for index in sorted(detailed)],
    )


def _largest(values: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    some = (
        np.argpartition(-values, count)[:count] if len(values) > count else np.arange(len(values))
    )
    return some[np.lexsort((some, -values[some]))]


def _levels(phase_s: NDArray[np.float32], total_s: NDArray[np.float32], room: int) -> list[Level]:
    count, size = len(total_s), 1
    levels = [Level(1, phase_s.tobytes(), [], b"")] if count <= room else []
    sums, slowest = phase_s, np.arange(count)
    while len(slowest) > _COARSEST or not levels:
        size *= _FACTOR
        sums = np.add.reduceat(sums, np.arange(0, len(sums), _FACTOR))
        pairs = np.pad(slowest, (0, -len(slowest) % _FACTOR), "edge").reshape(-1, _FACTOR)
        slowest = pairs[np.arange(len(pairs)), total_s[pairs].argmax(axis=1)]
        if len(slowest) <= max(_COARSEST, room // _FACTOR):
            sizes = np.minimum(size, count - size * np.arange(len(sums)))
            mean_s = (sums / sizes[:, None]).astype("<f4")
            levels.append(
                Level(size, mean_s.tobytes(), slowest.tolist(), phase_s[slowest].tobytes())
            )
    return levels


def _ranges(mask: Mask) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))[:_MAX_RANGES]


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
