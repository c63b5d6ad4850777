"""How much of the host's exposed time left the device with no kernel to run.

Marks show when the device was behind, but not the gaps between its kernels. So some of the idle
time is certain, and the rest is a guess, which the driver's readings correct where there are any.
"""

from typing import NamedTuple

import numpy as np

from stepwatch.analysis.run.device.cover import HostCover
from stepwatch.analysis.run.device.host_calls import HostCalls
from stepwatch.analysis.run.device.slices import FORWARD_OF_BACKWARD
from stepwatch.analysis.run.device.timeline import DeviceTimeline
from stepwatch.analysis.run.loop import BETWEEN_PASSES, Floats, ratio
from stepwatch.store.rows import (
    BACKWARD,
    CHECKPOINT,
    COMPILE,
    DATA,
    FORWARD,
    GC,
    VALIDATION,
    SliceFlag,
)

_NO_KERNELS = [CHECKPOINT, COMPILE, GC]


class DeviceIdle(NamedTuple):
    """Bounds and a best guess for the device's idle time, for each row of a `HostCover`."""

    least_s: Floats
    likely_s: Floats
    most_s: Floats

    def adding_up_to(self, total_s: float, first: Floats) -> Floats:
        """The guess, moved towards a measured total as far as the bounds allow.

        Of what is added, the rows in `first` get theirs first.
        """
        idle_s = self.likely_s
        if total_s < idle_s.sum():
            return _towards(idle_s, self.least_s, total_s)
        idle_s = _towards(idle_s, idle_s + (self.most_s - idle_s) * first, total_s)
        return _towards(idle_s, self.most_s, total_s)


def _towards(start_s: Floats, end_s: Floats, total_s: float) -> Floats:
    whole_s = end_s.sum() - start_s.sum()
    part = np.clip((total_s - start_s.sum()) / whole_s, 0, 1) if whole_s else 0
    return start_s + part * (end_s - start_s)


def idle_of(timeline: DeviceTimeline, cover: HostCover, calls: HostCalls) -> DeviceIdle:
    slices, phase, exposed_s = timeline.slices, cover.phase, cover.exposed_s

    def share_of_exposed(seconds: Floats, pauses: float) -> Floats:
        whole_s = timeline.by_phase(slices.exposed_s) + timeline.pause_s
        return ratio(timeline.by_phase(seconds) + pauses * timeline.pause_s, whole_s)

    empty = share_of_exposed(slices.exposed_s * slices.has(SliceFlag.QUEUES_NOTHING), 0)
    empty[_NO_KERNELS] = 1
    caught_up = share_of_exposed(slices.exposed_s * slices.ends_caught_up, 1)
    between = np.isin(phase, BETWEEN_PASSES)
    if not timeline.knows_backlog:
        caught_up *= np.isin(np.arange(len(caught_up)), BETWEEN_PASSES)

    is_certain = (calls.plain & between) | (calls.copies & (phase == DATA))
    least = np.maximum(empty[phase], is_certain * caught_up[phase])

    # A launch leaves the device idle if it has caught up by the end, and not because of a wait.
    waits = calls.is_long & ~calls.leads & ~calls.computes & (calls.reads | ~between)
    waits |= calls.is_held
    launching = caught_up * (cover.by_phase(exposed_s * waits) == 0)
    backward_kept_up = (
        caught_up[BACKWARD] * ratio(cover.by_phase(exposed_s), timeline.steady_s)[BACKWARD]
    )
    launching[FORWARD] = max(launching[FORWARD], min(1, backward_kept_up))
    is_host_work = calls.plain | calls.leads | calls.is_long | (calls.copies & between)
    likely = np.where(is_host_work, 1.0, launching[phase]) * ~waits
    likely_s = np.maximum(least, likely) * exposed_s

    # The forward pass's own kernels may hide some of that. The backward pass tells their length.
    device_s = timeline.steady_s
    if device_s[BACKWARD] > 0:
        kernel_s = FORWARD_OF_BACKWARD * (device_s - cover.by_phase(likely_s))[BACKWARD]
        leading, trailing = ((phase == FORWARD) & x for x in (calls.leads, ~calls.leads))
        spare_s = device_s[FORWARD] - kernel_s
        exact = share_of_exposed(slices.exposed_s * slices.is_exact, 1)[FORWARD]
        # A device that ends the pass caught up, but can't keep up with launches, was waited for.
        exact *= 1 - caught_up[FORWARD] * (1 - min(1, backward_kept_up))
        likely_s[leading] *= np.clip(ratio(spare_s, likely_s[leading].sum()), exact, 1)
        spare_s -= likely_s[leading].sum()
        likely_s[trailing] *= np.clip(ratio(spare_s, likely_s[trailing].sum()), 0, 1)
    else:
        likely_s[np.isin(phase, [FORWARD, VALIDATION]) & calls.copies & ~calls.leads] = 0
    least_s = least * exposed_s
    return DeviceIdle(least_s, np.maximum(least_s, likely_s), exposed_s)
