"""The loop's wall time, split into phases."""

import math

import numpy as np

from stepwatch.analysis.device import DeviceTimes
from stepwatch.analysis.loop import Floats
from stepwatch.analysis.ranks import Rank
from stepwatch.analysis.report import Phase
from stepwatch.store.rows import PHASES


def summarise_phases(ranks: list[Rank], devices: list[DeviceTimes | None]) -> dict[str, Phase]:
    def per_rank(columns: list[Floats]) -> Floats:
        return sum(columns, np.zeros(len(PHASES))) / max(1, len(ranks))

    total_s = per_rank([each.loop.phase_s for rank in ranks for each in rank])
    timed = [times for times in devices if times]
    if timed and len(timed) == len(devices):
        device_s = per_rank([times.total_s for times in timed])
        idle_s = per_rank([times.idle_s for times in timed])
    else:
        device_s = idle_s = np.full(len(PHASES), np.nan)
    return _largest_first(total_s, device_s, idle_s)


def mean_phases(ranks: list[dict[str, Phase]]) -> dict[str, Phase]:
    def mean(key: str) -> Floats:
        values = [[getattr(phases[name], key) for name in PHASES] for phases in ranks]
        means: Floats = np.array(values, np.float64).mean(axis=0)  # None becomes NaN
        return means

    return _largest_first(mean("total_s"), mean("device_s"), mean("device_idle_s"))


def _largest_first(total_s: Floats, device_s: Floats, idle_s: Floats) -> dict[str, Phase]:
    wall_s = float(total_s.sum())
    return {
        PHASES[index]: Phase(
            total_s=float(total_s[index]),
            share=float(total_s[index]) / wall_s if wall_s else 0.0,
            device_s=_known(device_s[index]),
            device_idle_s=_known(idle_s[index]),
        )
        for index in np.argsort(-total_s, kind="stable")
    }


def _known(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
