"""A run's table of phases: the loop's wall time and device time in each, averaged over ranks."""

import math

import numpy as np

from stepwatch.analysis.run.device.times import DeviceTimes, mostly_measured
from stepwatch.analysis.run.loop import Floats
from stepwatch.analysis.run.rank_loops import Rank
from stepwatch.analysis.schema.parts import Phase
from stepwatch.store.rows import OTHER, PHASES

_ON_DEVICE = ("device_s", "device_idle_s", "device_busy_s", "device_wait_s")  # as in `Phase`


def summarise_phases(
    ranks: list[Rank], devices: list[DeviceTimes | None], setup_s: float = 0.0
) -> dict[str, Phase]:
    """`setup_s` is all ranks' time between trainings, which counts as other."""
    count = max(1, len(ranks))
    loops = zip((each for rank in ranks for each in rank), devices, strict=True)
    total_s = sum(((times or each).loop.phase_s for each, times in loops), np.zeros(len(PHASES)))
    is_measured = mostly_measured(devices)
    on_device = np.sum([_on_device(each, is_measured) for each in devices or [None]], axis=0)
    total_s[OTHER] += setup_s
    on_device[_ON_DEVICE.index("device_s"), OTHER] += setup_s
    return _largest_first(total_s / count, on_device / count)


def _on_device(times: DeviceTimes | None, is_measured: bool) -> Floats:
    """A row for each of `_ON_DEVICE`, with NaN for what is not known."""
    if not times:
        return np.full((len(_ON_DEVICE), len(PHASES)), np.nan)
    idle_s = times.cover.by_phase(times.least_idle_s * ~times.calls.copies)
    idle_s = np.minimum(idle_s + times.timeline.warmup_idle_s, times.total_s)
    busy_s = times.kernel_s if is_measured else times.kernel_s * np.nan
    waited_s = times.loop.phase_s - times.host_s
    return np.array([times.total_s, idle_s, busy_s, waited_s])


def mean_phases(ranks: list[dict[str, Phase]]) -> dict[str, Phase]:
    def mean(key: str) -> Floats:
        values = [[getattr(phases[name], key) for name in PHASES] for phases in ranks]
        means: Floats = np.array(values, np.float64).mean(axis=0)  # None becomes NaN
        return means

    return _largest_first(mean("total_s"), np.array([mean(key) for key in _ON_DEVICE]))


def busy_share(phases: dict[str, Phase]) -> float | None:
    busy_s = [each.device_busy_s for each in phases.values() if each.device_busy_s is not None]
    wall_s = sum(each.total_s for each in phases.values())
    return min(1.0, sum(busy_s) / wall_s) if busy_s and wall_s else None


def _largest_first(total_s: Floats, on_device: Floats) -> dict[str, Phase]:
    wall_s, phases = float(total_s.sum()), {}
    for index in np.argsort(-total_s, kind="stable"):
        seconds = float(total_s[index])
        known = [None if math.isnan(x) else x for x in on_device[:, index].tolist()]
        phases[PHASES[index]] = Phase(seconds, seconds / wall_s if wall_s else 0.0, *known)
    return phases
