"""The page's chart of steps, and its heat map of ranks by steps."""

from collections.abc import Callable
from typing import Final

import numpy as np
from numpy.typing import NDArray

from stepwatch.analysis.run.loop import Mask
from stepwatch.analysis.views.view import Heat, HeatLayer, Level, StepDetail, StepsChart
from stepwatch.store.rows import PHASES

_MAX_SINGLE_STEPS = 16384  # in all of a page's tracks, which bounds its size
_COARSEST = 48  # groups in the last level, which even a narrow window can draw
_FACTOR = 2  # times as many steps in each level's groups as in those of the one before
_LISTED = 8  # slowest steps that the page names
_MAX_RANGES = 200  # of steps that are shaded as left out, which bounds the page's size
_MAX_CELLS = 100_000  # in the heat map, which bounds the page's size
_MAX_COLUMNS = 400  # in the heat map, so that each is a few pixels wide
_LEAST_RANGE = 0.1  # of a step, so that noise does not get the strongest colour
MAX_TRACKS: Final = 8  # ranks or traces that get charts of their own, which bounds the page's size
_DETAILED = 64  # slow steps on a page that have their phases and stacks, and as many spikes
_FIRST_DETAILED = 10  # the first steps have those too, as they show the warm-up
_SPIKE = 2  # times the median step, which ordinary noise stays under
_HIGH_PERCENTILE = 98  # the step that sets the top of the axis, so spikes don't flatten the rest
_ABOVE_HIGH = 1.25  # the axis reaches this many times that step,
_ABOVE_MEDIAN = 1.5  # and at least this many times the median, so that bars don't touch its top
_COLOUR_PERCENTILES = [2, 99.5]  # the ends of the colour scale, which a few cells must not stretch


def steps_view(
    phase_s: NDArray[np.float32],
    left_out: dict[str, Mask],
    detail_of: Callable[[int], StepDetail],
    share: float,
    numbers: list[int] | None = None,
) -> StepsChart:
    """The chart of these steps. `share` is its part of the room that a page has for steps."""
    count, used = len(phase_s), np.flatnonzero(phase_s.max(axis=0) > 0)
    phase_s = np.ascontiguousarray(phase_s[:, used], "<f4")
    total_s = np.einsum("ij->i", phase_s)
    is_usual = ~np.logical_or.reduce([np.zeros(count, bool), *left_out.values()])
    usual = np.flatnonzero(is_usual) if is_usual.any() else np.arange(count)
    median_s, high_s = np.percentile(total_s[usual], [50, _HIGH_PERCENTILE]).tolist()
    most = max(_LISTED, round(_DETAILED * share))
    slowest = usual[_largest(total_s[usual], most)].tolist()
    spikes = usual[total_s[usual] > _SPIKE * median_s][:most].tolist()
    first = range(min(count, _FIRST_DETAILED))
    detailed = {*slowest, *spikes, *first, *_largest(total_s, _LISTED).tolist()}
    return StepsChart(
        count=count,
        numbers=numbers or [],
        phases=[PHASES[phase] for phase in used],
        levels=_levels(phase_s, total_s, round(_MAX_SINGLE_STEPS * share)),
        median_s=median_s,
        usual_top_s=max(_ABOVE_HIGH * high_s, _ABOVE_MEDIAN * median_s),
        left_out=[(*x, why) for why, mask in left_out.items() for x in _ranges(mask)],
        slowest=slowest[:_LISTED],
        details=[detail_of(index) for index in sorted(detailed)],
    )


def heat_of(
    ranks: list[int],
    hosts: list[str],
    numbers: NDArray[np.intp],
    work_s: NDArray[np.float32],
    wait_s: NDArray[np.float32],
) -> Heat:
    """The heat map of work and waiting.

    The two arrays have a row for each rank, and a column for each of the steps `numbers`.
    """
    columns = max(1, min(len(numbers), _MAX_COLUMNS, _MAX_CELLS // len(ranks)))
    edges = np.arange(columns + 1) * len(numbers) // columns
    work_s, wait_s = (
        (np.add.reduceat(each, edges[:-1], axis=1) / np.diff(edges)).astype("<f4")
        for each in (work_s, wait_s)
    )
    least_s = _LEAST_RANGE * float(np.median(work_s + wait_s))

    def layer(title: str, mean_s: NDArray[np.float32]) -> HeatLayer:
        low_s, high_s = np.percentile(mean_s, _COLOUR_PERCENTILES).tolist()
        highest_rank_s = float(np.median(mean_s, axis=1).max())
        return HeatLayer(
            title, low_s, max(high_s, highest_rank_s, low_s + least_s), mean_s.tobytes()
        )

    steps = zip(numbers[edges[:-1]].tolist(), numbers[edges[1:] - 1].tolist(), strict=True)
    return Heat(ranks, hosts, list(steps), [layer("Work", work_s), layer("Waiting", wait_s)])


def _largest(values: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    some = (
        np.argpartition(-values, count)[:count] if len(values) > count else np.arange(len(values))
    )
    return some[np.lexsort((some, -values[some]))]


def _levels(phase_s: NDArray[np.float32], total_s: NDArray[np.float32], room: int) -> list[Level]:
    """The steps in ever larger groups, each of which keeps its slowest step."""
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
