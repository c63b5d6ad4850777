"""What a loop waits for most: its device, the host's own work, its data or other ranks."""

from typing import get_args

import numpy as np

from stepwatch.analysis.run.device.times import DeviceTimes
from stepwatch.analysis.run.loop import Floats, Loop
from stepwatch.analysis.schema.parts import Bound, Finding
from stepwatch.store.rows import COMPILE, DATA, SYNC

_BOUNDS: tuple[Bound, ...] = get_args(Bound)
# A line sets the pace if the device idles in it for this share of the time for which the backlog
# hid it.
_OUTLASTS = 0.2
_NOTICEABLE = 0.05  # of the loop. Less idling or waiting than this does not change the verdict


def critical_s(loop: Loop, device: DeviceTimes | None) -> Floats:
    """For each kind of bound, the time in which it set the pace. NaN where that is not known."""
    if device and not (device.timeline.knows_backlog or device.is_measured):
        return np.full(len(_BOUNDS), np.nan)
    loop = device.loop if device else loop
    host_s, kernel_s, copy_s, sync_s = loop.phase_s.copy(), 0.0, 0.0, loop.phase_s[SYNC]
    if device:
        cover, copies = device.cover, device.calls.copies
        own_s = device.own_s * ~copies
        idle_s, sync_s = device.idle_s * ~copies, device.total_s[SYNC]
        copy_s = device.idle_s @ copies + device.unseen_copy_s.sum()
        # Work that outlasts the backlog sets the pace from its start, though the device is busy
        # then. So does all work, if the host never waits.
        outlasts = cover.by_line(idle_s) > _OUTLASTS * cover.by_line(cover.draining_s)
        outlasts |= (cover.phase == DATA) & (
            idle_s @ (cover.phase == DATA) > _NOTICEABLE * loop.wall_s
        )
        pacing_s = np.maximum(idle_s, np.minimum(own_s, idle_s + cover.draining_s) * outlasts)
        if device.waited_s.sum() < _NOTICEABLE * loop.wall_s < idle_s.sum():
            pacing_s = own_s
        host_s = cover.by_phase(pacing_s)
        kernel_s = device.kernel_s.sum() - device.kernel_s[SYNC] - (pacing_s - idle_s).sum()
        # With no readings, the device may have idled in all that is exposed and no wait.
        unknown_s = np.maximum(0, np.minimum(own_s, cover.exposed_s) - pacing_s).sum()
        unknown_s += device.waited_s.sum() * device.waits_are_doubtful
        if (
            not device.is_measured
            and 0 < kernel_s - host_s.sum() < 2 * unknown_s - _NOTICEABLE * loop.wall_s
        ):
            return np.full(len(_BOUNDS), np.nan)
    rest_s = np.delete(host_s, [DATA, SYNC, COMPILE]).sum()
    return np.array([max(0.0, kernel_s), rest_s, host_s[DATA] + copy_s, sync_s])


def on_the_host(seconds: float) -> Floats:
    """As `critical_s`, for time outside any loop, such as the set-up between two trainings."""
    return np.array([seconds * (name == "host") for name in _BOUNDS])


def bound_of(parts_s: list[Floats], slow_input: list[Finding]) -> Bound | None:
    """What the loops wait for most, from each one's `critical_s`."""
    total_s = np.sum([np.zeros(len(_BOUNDS)), *parts_s], axis=0)
    if not total_s.sum() > 0:
        return None
    shares = dict(zip(_BOUNDS, total_s / total_s.sum(), strict=True))
    # Where there is no fetch to see, only a finding tells input from the host's other work.
    waited = max((x.saving_share or 0 for x in slow_input), default=0)
    unfetched = np.clip(waited - shares["data"], 0, shares["host"])
    shares["data"], shares["host"] = shares["data"] + unfetched, shares["host"] - unfetched
    return max(_BOUNDS, key=lambda name: float(shares[name]))
