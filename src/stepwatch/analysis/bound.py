"""What a loop waits for most: its device, the host's own work, its data or other ranks."""

from typing import get_args

import numpy as np

from stepwatch.analysis.device.times import DeviceTimes
from stepwatch.analysis.loop import Floats, Loop
from stepwatch.analysis.report import Bound, Finding
from stepwatch.store.rows import COMPILE, DATA, SYNC

_BOUNDS: tuple[Bound, ...] = get_args(Bound)
_NOTICEABLE = 0.05  # of the loop


def critical_s(loop: Loop, device: DeviceTimes | None) -> Floats:
    """For each kind of bound, the time in which it set the pace. NaN where that is not known."""
    if device and not (device.timeline.knows_backlog or device.is_measured):
        return np.full(len(_BOUNDS), np.nan)
    host_s, kernel_s, copy_s, sync_s = loop.phase_s.copy(), 0.0, 0.0, loop.phase_s[SYNC]
    if device:
        copies = device.calls.copies
        host_s, sync_s = device.cover.by_phase(device.idle_s * ~copies), device.total_s[SYNC]
        kernel_s = device.kernel_s.sum() - device.kernel_s[SYNC]
        copy_s = device.idle_s @ copies + device.unseen_copy_s.sum()
        # A host that never waits sets the pace all the time, even while the device works.
        if device.waited_s.sum() < _NOTICEABLE * loop.wall_s < host_s.sum():
            host_s, kernel_s = np.maximum(0, device.host_s - device.timeline.warmup_s), 0.0
            copy_s = 0.0
    rest_s = np.delete(host_s, [DATA, SYNC, COMPILE]).sum()
    return np.array([kernel_s, rest_s, host_s[DATA] + copy_s, sync_s])


def bound_of(parts_s: list[Floats], findings: list[Finding]) -> Bound | None:
    """From each loop's `critical_s`."""
    total_s = np.sum([np.zeros(len(_BOUNDS)), *parts_s], axis=0)
    if not total_s.sum() > 0:
        return None
    shares = dict(zip(_BOUNDS, total_s / total_s.sum(), strict=True))
    # Where there is no fetch to see, only a finding tells input from the host's other work.
    waited = max((x.saving_share or 0 for x in findings if x.kind == "input"), default=0)
    unfetched = np.clip(waited - shares["data"], 0, shares["host"])
    shares["data"], shares["host"] = shares["data"] + unfetched, shares["host"] - unfetched
    return max(_BOUNDS, key=lambda name: float(shares[name]))
