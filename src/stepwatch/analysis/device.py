"""The device's time in each phase, scaled up from the steps that were timed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwatch.analysis.loop import CLOCK_SLACK_NS, EVALUATION_WORK, Floats, rebook
from stepwatch.analysis.ranks import ProcessLoop
from stepwatch.store.rows import (
    BACKWARD,
    DATA,
    FORWARD,
    HOST_ONLY_PHASES,
    OTHER,
    PHASES,
    VALIDATION,
)


class DeviceTimes(NamedTuple):
    total_s: Floats  # NaN for a phase that fell in no timed step
    idle_s: Floats
    timed_share: float


def device_times(each: ProcessLoop) -> DeviceTimes | None:
    loop, rows = each.loop, each.thread.device_rows
    if not rows["weight"].any():
        return None
    # Steps after the last timed one, or unfinished on the device, have no row to stand for them.
    steps = each.thread.device_steps_seen - each.thread.earlier_device_steps
    scale = max(1.0, steps / float(rows["weight"].sum(dtype=np.float64)))
    # Row times are exact to seven digits only, and so is the loop's end.
    rows = rows[loop.holds(rows["start_ns"], CLOCK_SLACK_NS)]
    if not rows["weight"].any():
        return None
    sampled = rows["weight"] > 0
    weights = np.where(sampled, rows["weight"].astype(np.float64) * scale, 1)
    phase_s, idle_s, host_s = (
        rows[column].astype(np.float64) / 1e9 for column in ("phase_ns", "idle_ns", "host_ns")
    )

    if loop.eval_is_forward:
        rebook(phase_s, slice(None), [VALIDATION], FORWARD)
    total_idle_s = np.zeros(len(PHASES))
    validating = loop.is_validating(rows["start_ns"], CLOCK_SLACK_NS)
    if validating.any():
        validating &= phase_s[:, BACKWARD] == 0
        rebook(phase_s, validating, EVALUATION_WORK, VALIDATION)
        column = HOST_ONLY_PHASES.index(DATA)
        total_idle_s[VALIDATION] = weights[validating] @ idle_s[validating, column]
        idle_s[validating, column] = host_s[validating, column] = 0

    total_s: Floats = weights @ phase_s
    # Waits come in spikes that a sample misses or overcounts, but the host's total is exact.
    for phase, idle, host in zip(HOST_ONLY_PHASES, weights @ idle_s, weights @ host_s, strict=True):
        if host > 0:
            total_idle_s[phase] = min(1.0, idle / host) * loop.phase_s[phase]
            total_s[phase] = max(0.0, total_s[phase] - idle) + total_idle_s[phase]
    timed = (total_s > 0) | (loop.phase_s == 0)
    timed[OTHER] = True  # every step has some
    timed[list(HOST_ONLY_PHASES)] |= weights @ host_s > 0
    total_s[~timed] = total_idle_s[~timed] = np.nan
    return DeviceTimes(total_s, total_idle_s, float(sampled.sum() / weights[sampled].sum()))


def device_step_s(each: ProcessLoop) -> NDArray[np.float32]:
    """Each step's phases on the device. One that was not timed gets the mean of those that were."""
    loop, rows = each.loop, each.thread.device_rows
    rows = rows[loop.holds(rows["start_ns"], CLOCK_SLACK_NS)]
    rows = rows[~loop.is_validating(rows["start_ns"], CLOCK_SLACK_NS)]
    times_ns = rows["start_ns"] + CLOCK_SLACK_NS
    step = np.maximum(0, np.searchsorted(loop.step_start_ns, times_ns, side="right") - 1)
    phase_s = np.zeros((len(loop.step_s), len(PHASES)), np.float32)
    np.add.at(phase_s, step, rows["phase_ns"] / np.float32(1e9))
    is_timed = np.zeros(len(phase_s), bool)
    is_timed[step[rows["weight"] > 0]] = True
    if is_timed.any():
        timed = rows[rows["weight"] > 0]
        phase_s[~is_timed] += np.average(timed["phase_ns"], 0, timed["weight"]) / np.float32(1e9)
    return phase_s
