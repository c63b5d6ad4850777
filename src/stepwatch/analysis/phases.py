"""The loop's wall time, split into phases."""

import math
from statistics import fmean

import numpy as np

from stepwatch.analysis.device import DeviceTimes
from stepwatch.analysis.loop import Floats
from stepwatch.analysis.ranks import Ranks
from stepwatch.analysis.report import Phase
from stepwatch.store.rows import PHASES


def summarise_phases(ranks: Ranks, devices: list[DeviceTimes | None]) -> dict[str, Phase]:
    def per_rank(columns: list[Floats]) -> Floats:
        return sum(columns, np.zeros(len(PHASES))) / max(1, len(ranks.ranks))

    total_s = per_rank([each.loop.phase_s for each in ranks.loops])
    timed = [times for times in devices if times]
    if timed and len(timed) == len(devices):
        device_s = per_rank([times.total_s for times in timed])
        idle_s = per_rank([times.idle_s for times in timed])
    else:
        device_s = idle_s = np.full(len(PHASES), np.nan)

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


def mean_phases(ranks: list[dict[str, Phase]]) -> dict[str, Phase]:
    def mean(name: str, key: str) -> float | None:
        values = [getattr(phases[name], key) for phases in ranks]
        return None if None in values else fmean(values)

    total_s = {name: mean(name, "total_s") or 0.0 for name in PHASES}
    wall_s = sum(total_s.values()) or 1.0
    return {
        name: Phase(
            total_s[name],
            total_s[name] / wall_s,
            mean(name, "device_s"),
            mean(name, "device_idle_s"),
        )
        for name in sorted(PHASES, key=lambda name: -total_s[name])
    }
