"""A loop's times on its device (busy, idle and waited for), settled by the driver's readings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.run.device import calls as stack_calls
from stepwatch.analysis.run.device.cover import HostCover, cover_of
from stepwatch.analysis.run.device.host_calls import HostCalls, host_calls, in_native_calls
from stepwatch.analysis.run.device.idle import idle_of
from stepwatch.analysis.run.device.timeline import DeviceTimeline, timeline_of
from stepwatch.analysis.run.device.waiting import DeviceWaiting, waiting_of
from stepwatch.analysis.run.loop import Floats, Loop
from stepwatch.analysis.run.rank_loops import ProcessLoop, RankLoops
from stepwatch.analysis.run.samples import Samples, loop_samples
from stepwatch.analysis.run.steps import warmup_count
from stepwatch.store.reader import StoredProcess
from stepwatch.store.records import ResourceReading
from stepwatch.store.rows import BACKWARD, DATA, FORWARD, OTHER, PHASES, VALIDATION

# The driver's readings scatter, and leave out the gaps between queued kernels.
_DRIVERS_ERROR = 0.08
_ENOUGH_READINGS = 4  # of the driver's, so that one from before the loop can't decide alone
_JUST_AFTER_NS = 50e6  # the driver's period is 1/6 s or more, so such a reading is still the loop's
_HIGH = 0.8  # the quantile of the readings that chance alone would not hold down
_OFTEN_SHARED = 0.1  # of the readings. In fewer, another process is too brief to distort the mean
_SURE_ERRORS = 2  # standard errors, at which the readings and a guess get the same weight


@dataclass(frozen=True)
class DeviceTimes:
    """One loop's busy and idle time on its device, and the host's waiting for it.

    `idle_s` and the like have a row for each of the `cover`'s. The rest are by phase.
    """

    loop: Loop  # until the device has finished, which the host is taken to wait for
    timeline: DeviceTimeline
    cover: HostCover
    calls: HostCalls
    waiting: DeviceWaiting
    idle_s: Floats  # with no kernel running, and so with blocking copies
    least_idle_s: Floats
    unseen_copy_s: Floats  # queued copies, for which the host does not wait
    is_measured: bool  # the driver's readings have settled the idle time between its bounds
    is_shared: bool

    @property
    def total_s(self) -> Floats:
        return self.timeline.total_s

    @property
    def kernel_s(self) -> Floats:
        idle_s = self.cover.by_phase(self.idle_s) + self.timeline.warmup_idle_s
        return np.maximum(0, self.total_s - idle_s - self.unseen_copy_s)

    @property
    def queued_share(self) -> float:
        """The share of the time after the warm-up in which the device is known to have had work."""
        steady_s = self.loop.wall_s - self.timeline.warmup_s.sum()
        return max(0.0, float(1 - self.cover.exposed_s.sum() / steady_s))

    @property
    def waits_are_doubtful(self) -> bool:
        """Whether what is taken for waiting may be launches, which only the driver could tell."""
        is_held = (self.calls.is_held & (self.cover.phase == BACKWARD)).any()
        return bool(is_held) and self.timeline.keeps_up_with_backward and not self.is_measured

    @property
    def waited_s(self) -> Floats:
        return self.waiting.for_results_s + self.waiting.for_room_s

    @property
    def own_s(self) -> Floats:
        """For each of the `cover`'s rows, the host's time without its waiting."""
        return np.maximum(0, self.cover.host_s - self.waited_s)

    @property
    def host_s(self) -> Floats:
        """The host's own time, by phase."""
        return np.maximum(0, self.loop.phase_s - self.cover.by_phase(self.waited_s))

    def as_samples(self, seconds: Floats) -> Samples:
        samples = self.cover.samples
        return replace(samples, weight_s=seconds[: len(samples)].copy())

    def host_samples(self) -> Samples:
        """The samples without the host's waiting, or the warm-up, in which that is not known."""
        return self.as_samples(self.own_s)

    def paced_loop(self) -> Loop:
        """The loop with each step as long as it took the device, and not the host."""
        step_s, acting = self.timeline.step_s, self.loop.acting
        if acting and acting.calls_per_s:  # which the host made before the device had finished
            hosts_share = 1 - self.timeline.tail_s / self.loop.wall_s
            acting = acting._replace(calls_per_s=acting.calls_per_s * hosts_share)
        return replace(
            self.loop,
            acting=acting,
            phase_s=self.total_s,
            step_s=step_s.sum(axis=1) - step_s[:, VALIDATION],
            step_phase_ns=(step_s * 1e9).astype(np.float32),
        )


class _Utilization(NamedTuple):
    """The share of time in which a kernel ran, as the driver (NVML) read it."""

    mean: float
    high: float
    error: float  # the mean's standard one
    readings: int

    def weighed_against(self, guess: float) -> float:
        """A guess at the busy share, moved as far as the readings surely differ from it."""
        gap = self.mean - guess
        return guess + gap**3 / (gap**2 + (_SURE_ERRORS * self.error) ** 2) if gap else guess


def trains_on_the_host(process: StoredProcess) -> bool:
    """Whether a device is in use, but has never held as much as the weights that are trained."""
    peak_bytes = max((each.device_memory_bytes or 0 for each in process.resources), default=0)
    optimizers = process.optimizers
    return bool(optimizers) and all(
        not x.on_device and 0 < peak_bytes < x.elements for x in optimizers
    )


def device_times(each: ProcessLoop) -> DeviceTimes | None:
    process, loop = each.process, each.loop.with_a_step()
    if trains_on_the_host(process) or not (timeline := timeline_of(each.thread, loop)):
        return None
    samples = loop_samples(each, loop)
    is_read = in_native_calls(samples) & samples.where(stack_calls.reads)
    cover = cover_of(timeline, loop, samples, is_read)

    shared = _is_shared(process.resources, loop)
    used = None if shared else utilization_in(process.resources, loop, timeline.tail_s)
    steady_s = loop.wall_s + timeline.tail_s - float(timeline.warmup_s.sum())
    passes_s = float(timeline.steady_s[[FORWARD, BACKWARD]].sum())
    is_low = bool(
        used and used.readings >= _ENOUGH_READINGS and used.mean * steady_s < passes_s / 2
    )
    calls = host_calls(timeline, cover, passes_idle=is_low)
    idle = idle_of(timeline, cover, calls)
    if used and (1 - used.mean + _DRIVERS_ERROR) * steady_s < idle.least_s.sum():
        used = None  # the work of another process, or of streams that the loop does not wait for
    # An early reading can reach back to before the loop, so a few low ones prove no copies.
    is_below = bool(used and (1 - used.high - _DRIVERS_ERROR) * steady_s > idle.most_s.sum())
    if used and is_below and used.readings < _ENOUGH_READINGS:
        used = None
    idle_s, unseen_s = idle.likely_s, np.zeros(len(PHASES))
    # What a fetch queues is copies, unless the driver saw kernels run.
    fetched_s = max(0.0, (timeline.steady_s - cover.by_phase(idle.most_s))[DATA])
    if used:
        busy = used.weighed_against(1 - idle_s.sum() / steady_s)
        idle_s = idle.adding_up_to((1 - busy) * steady_s, (~calls.reads).astype(float))
        beyond_s = (1 - used.mean) * steady_s - idle_s.sum()
        if is_below:
            unseen_s[DATA] = min(beyond_s, fetched_s)
            unseen_s[FORWARD] = beyond_s - unseen_s[DATA]
    elif any(each.settings.pin_memory for each in process.loader_passes):
        unseen_s[DATA] = fetched_s
    waiting = waiting_of(timeline, loop, cover, calls, idle_s)
    tail_s = timeline.tail_s * (cover.is_unsampled & (cover.phase == OTHER))
    return DeviceTimes(
        loop=replace(loop, phase_s=loop.phase_s + cover.by_phase(tail_s)),
        timeline=timeline,
        cover=replace(cover, behind_s=cover.behind_s + tail_s),
        calls=calls,
        waiting=waiting._replace(for_room_s=waiting.for_room_s + tail_s),
        idle_s=idle_s,
        least_idle_s=idle.least_s,
        unseen_copy_s=unseen_s,
        is_measured=used is not None,
        is_shared=shared,
    )


def mostly_measured(devices: Sequence[DeviceTimes | None]) -> bool:
    """Whether the driver's readings cover most of these loops' time.

    Of a sweep's short trainings, some fall between two readings. Their marks then stand in.
    """
    timed = [each for each in devices if each]
    measured_s = sum(each.loop.wall_s for each in timed if each.is_measured)
    is_shared = any(each.is_shared for each in timed)
    return not is_shared and measured_s > sum(each.loop.wall_s for each in timed) / 2


def on_devices(ranks: RankLoops, devices: list[DeviceTimes | None]) -> RankLoops:
    """The same ranks, with each loop that has a device on that device's timeline."""
    times = iter(devices)

    def paced(each: ProcessLoop) -> ProcessLoop:
        device = next(times)
        return each._replace(loop=device.paced_loop()) if device and len(each.loop.step_s) else each

    return replace(ranks, ranks=[list(map(paced, rank)) for rank in ranks.ranks])


def _is_shared(records: list[ResourceReading], loop: Loop) -> bool:
    """Whether another process worked on the device for a good part of the loop."""
    shared = [x.device_is_shared for x in records if loop.start_ns <= x.time_ns <= loop.end_ns]
    return sum(shared) > _OFTEN_SHARED * len(shared)


def utilization_in(
    records: list[ResourceReading], loop: Loop, tail_s: float
) -> _Utilization | None:
    """The utilization after the warm-up. Each reading is of the moments before it."""
    since_ns = int(loop.step_start_ns[warmup_count(loop)])
    until_ns = loop.end_ns + tail_s * 1e9 + _JUST_AFTER_NS
    inside = [x for x in records if since_ns <= x.time_ns <= until_ns]
    columns = [
        (x.time_ns, x.device_utilization_samples, x.device_utilization_total) for x in inside
    ]
    spans_ns, readings, totals = np.diff(np.array(columns, np.float64).reshape(-1, 3), axis=0).T
    known = (readings > 0) & (spans_ns > 0)
    if not known.any():
        return None
    shares = np.clip(totals[known] / readings[known], 0, 1)
    mean = float(np.average(shares, weights=spans_ns[known]))
    high = max(mean, float(np.quantile(shares, _HIGH)))
    # From neighbours' differences, since a load that changes slowly is no error.
    error = float(np.sqrt(np.sum(np.diff(shares) ** 2) / 2) / len(shares))
    return _Utilization(mean, high, error, int(readings[known].sum()))
