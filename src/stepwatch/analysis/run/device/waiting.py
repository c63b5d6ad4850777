"""The host's waiting for a busy device, in whichever call it falls."""

from typing import NamedTuple

import numpy as np

from stepwatch.analysis.run.device.cover import HostCover
from stepwatch.analysis.run.device.host_calls import HostCalls
from stepwatch.analysis.run.device.timeline import DeviceTimeline
from stepwatch.analysis.run.loop import Floats, Loop, ratio
from stepwatch.store.rows import BACKWARD, CHECKPOINT, COMPILE, DATA, GC, PHASES, SliceFlag

_STOPS_AT_ONCE = 0.1  # a call that waits goes on for no more than this part of its wait
_HELD_UP = 2  # times a phase's fastest run on the host, which a busy machine does not explain
_OFTEN_FULL = 0.25  # of a phase's time lay in slices that found the queue full


class DeviceWaiting(NamedTuple):
    """The host's two kinds of waiting for a busy device, for each row of a `HostCover`."""

    for_results_s: Floats  # which leaves the device with nothing queued
    for_room_s: Floats  # in a full launch queue, inside a backward pass, or after the loop


def waiting_of(
    timeline: DeviceTimeline, loop: Loop, cover: HostCover, calls: HostCalls, idle_s: Floats
) -> DeviceWaiting:
    slices, phase, draining_s = timeline.slices, cover.phase, cover.draining_s
    covered_s = draining_s + cover.behind_s

    # Any call is a wait if it holds most of the time until the backlog is gone, and ends with it.
    line_s = cover.by_line(draining_s)
    is_wait = calls.may_sync & (line_s > cover.by_phase(draining_s * ~calls.plain)[phase] / 2)
    is_wait &= cover.by_line(idle_s) <= _STOPS_AT_ONCE * line_s
    is_named, is_untimed = calls.reads | calls.copies, np.isnan(cover.before_end_s)
    for_results_s = np.where(is_named & is_untimed, covered_s, (is_named | is_wait) * draining_s)
    # A save begins by copying from the device, and keeps the GIL, so that samples come late.
    for_results_s = np.where(phase == CHECKPOINT, draining_s, for_results_s)
    for_results_s += calls.is_long * (cover.exposed_s - idle_s)

    # With no sample, only that ending tells.
    ends_with_it = slices.drains & (slices.exposed_s <= _STOPS_AT_ONCE * slices.backlog_s)
    parts_s = (timeline.by_phase(slices.backlog_s * x) for x in (ends_with_it, slices.drains))
    waits = ratio(*parts_s) * ~np.isin(np.arange(len(PHASES)), [BACKWARD, COMPILE, GC])
    for_results_s += cover.is_unsampled * waits[phase] * draining_s

    may_be_held = calls.native | (cover.is_unsampled & ~np.isin(phase, [DATA, COMPILE, GC]))
    launching_s = np.where(may_be_held, np.maximum(0, covered_s - for_results_s), 0)
    held_s = _held_s(timeline, loop) - cover.by_phase(for_results_s)
    held = np.clip(ratio(held_s, cover.by_phase(launching_s)), 0, 1)
    for_room_s = np.where(
        calls.is_held, cover.host_s - idle_s - for_results_s, held[phase] * launching_s
    )
    return DeviceWaiting(for_results_s, np.maximum(0, for_room_s))


def _held_s(timeline: DeviceTimeline, loop: Loop) -> Floats:
    """By phase, the host's time beyond what it takes while the queue has room."""
    slices, step_s = timeline.slices, loop.step_phase_ns / 1e9
    host_s = np.maximum(0, loop.phase_s - timeline.warmup_s)
    steps = np.count_nonzero(step_s, axis=0)
    unheld_s = np.min(step_s, axis=0, where=step_s > 0, initial=loop.wall_s) * steps
    was_full = timeline.by_phase(slices.host_s * slices.has(SliceFlag.QUEUE_WAS_FULL))
    always_s = np.where(was_full > _OFTEN_FULL * host_s, host_s, 0)
    held_s: Floats = np.where(
        (steps > 0) & (host_s > _HELD_UP * unheld_s), host_s - unheld_s, always_s
    )
    return held_s
