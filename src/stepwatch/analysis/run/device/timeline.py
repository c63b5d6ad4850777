"""The whole loop on the device's timeline, from the steps that were timed.

The host's time is known for every step. One that was not timed is taken to be like the timed step
that is most like it on the host, and what it took beyond that is a pause of the host's.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stepwatch.analysis.run.device.slices import Slices, slices_of
from stepwatch.analysis.run.loop import Floats, Loop, Mask, has, ratio
from stepwatch.analysis.run.samples import Indices
from stepwatch.analysis.run.steps import typical_steps, warmup_count
from stepwatch.store.reader import ThreadRows
from stepwatch.store.rows import BACKWARD, DATA, OPTIMIZER, PHASES, VALIDATION, RowFlag

_WHOLE = 0.97  # of a step's time, from which its slices leave nothing out
_ALIKE = 1.25  # a step up to this much longer than another did the same, more slowly
_ONE_OFF = 10  # times a validation's long slices, as when its workers start
_IN_STEP = 0.1  # a step's times on host and device differ by less, if neither ran ahead
_RECENT_STEPS = 3  # that are timed just before the last one that is
_LONG_SLICES = 0.9  # the quantile of a validation's slices that one-offs are measured against


@dataclass(frozen=True)
class DeviceTimeline:
    """A loop's time on its device, by step and by phase, with the untimed steps filled in."""

    slices: Slices
    weight: Floats  # how many like it each slice stands for
    step_s: Floats  # a row for each step
    is_timed: Mask
    pause_s: Floats  # by phase, beyond what the slices stand for
    warmup_s: Floats  # the same, for the first steps
    warmup_idle_s: Floats  # of that
    tail_s: float  # for which the device went on after the host had left the loop
    knows_backlog: bool

    def by_phase(self, seconds: Floats) -> Floats:
        """The loop's totals by phase, from a time for each slice."""
        return np.bincount(self.slices.phase, self.weight * seconds, len(PHASES)).astype(np.float64)

    @property
    def total_s(self) -> Floats:
        return self.by_phase(self.slices.device_s) + self.pause_s + self.warmup_s

    @property
    def steady_s(self) -> Floats:
        """The device's time by phase, after the warm-up."""
        return self.total_s - self.warmup_s

    @property
    def may_end_behind(self) -> Mask:
        """For each phase, whether the device usually has a backlog at its end, or nobody knows."""
        host_s = self.slices.host_s
        behind_s = self.by_phase(host_s * ~self.slices.ends_caught_up)
        found: Mask = (behind_s > self.by_phase(host_s) / 2) | (not self.knows_backlog)
        return found

    @property
    def keeps_up_with_backward(self) -> bool:
        """Whether the device has caught up by the end of the backward pass and the optimizer.

        Then that pass is all launches, or else it ends in a wait.
        """
        return not self.may_end_behind[[BACKWARD, OPTIMIZER]].any()


def timeline_of(thread: ThreadRows, loop: Loop) -> DeviceTimeline | None:
    if not (len(thread.device_slices) or len(thread.device_rows)):
        return None
    slices, warmup = slices_of(thread, loop), warmup_count(loop)
    weight, unsliced_s = _validation_weights(slices, loop)
    kept = (slices.step < 0) | (slices.step >= warmup)
    if not slices.device_s[kept].sum() > 0:
        return None
    knows_backlog = not thread.device_packed
    behind_s = float(slices.end_backlog_s[-1] - slices.backlog_s[0])
    tail_s = max(0.0, behind_s + _later_backlog_s(slices, loop)) * knows_backlog
    span_s = loop.wall_s + tail_s
    first_s = _by_step(slices, slices.device_s, loop)[:warmup]
    # Its backlog shows where even a first step kept the device busy, as in waiting for a rank.
    first_busy_s = first_s - _by_step(slices, slices.exposed_s, loop)[:warmup]
    slices, weight = slices[kept], weight[kept]

    host_s = loop.step_phase_ns.astype(np.float64) / 1e9
    host_s[:, VALIDATION] = 0
    device_s, seen_s = (_by_step(slices, x, loop) for x in (slices.device_s, slices.host_s))
    _share_fetches(loop, host_s, seen_s, device_s)
    missing_s = np.maximum(0, host_s - seen_s)
    is_timed = missing_s.sum(axis=1) <= (1 - _WHOLE) * host_s.sum(axis=1)
    missing_s[is_timed] = 0
    if not is_timed.any():  # as in a loop with no steps to tell apart
        weight *= span_s / (weight @ slices.device_s)
        none_s = np.zeros(len(PHASES))
        return DeviceTimeline(
            slices, weight, host_s, is_timed, none_s, none_s, none_s, tail_s, knows_backlog
        )

    is_usual = is_timed & ~loop.in_census
    is_usual = is_usual if (is_usual & typical_steps(loop)).any() else is_timed
    like = _most_alike(loop, host_s, device_s, is_usual, warmup)
    part = ratio(missing_s, host_s)  # a step is missing whole, or up to a rare event
    if not loop.earlier_steps:  # timing begins as soon as there is a device
        part[warmup : slices.step.min(where=slices.step >= 0, initial=len(part))] = 0
    part *= _stretch(host_s, device_s, like)[:, None]
    pause_s = _pauses_s(missing_s, usual_s=part * host_s[like])
    filled_s = part * device_s[like]
    pause_s[:warmup] = np.maximum(pause_s[:warmup], first_s - filled_s[:warmup])

    # A pause counts only as far as the device has time left for it, since the host may just have
    # waited for work that is counted already.
    left_s = span_s - weight @ slices.device_s - unsliced_s.sum() - filled_s.sum()
    pause_s *= np.clip(left_s / max(pause_s.sum(), 1e-12), 0, 1)
    step_s = device_s + filled_s + pause_s
    stands_for = np.zeros_like(part)
    np.add.at(stands_for, like, part)
    weight += np.where(slices.step >= 0, stands_for[slices.step, slices.phase], 0)

    beyond_usual_s = (first_busy_s - filled_s[:warmup]).sum(axis=0)
    pauses_s = np.array([pause_s[warmup:].sum(axis=0) + unsliced_s, pause_s[:warmup].sum(axis=0)])
    pauses_s *= min(1.0, span_s / max(pauses_s.sum(), 1e-12))
    return DeviceTimeline(
        slices=slices,
        weight=weight * max(0.0, span_s - pauses_s.sum()) / (weight @ slices.device_s),
        step_s=step_s,
        is_timed=is_timed,
        pause_s=pauses_s[0],
        warmup_s=pauses_s[1],
        warmup_idle_s=np.clip(pauses_s[1] - beyond_usual_s, 0, pauses_s[1]),
        tail_s=tail_s,
        knows_backlog=knows_backlog,
    )


def _later_backlog_s(slices: Slices, loop: Loop) -> float:
    """What the steps after the last timed one add, where the host was still running away.

    That happens in a run so short that the launch queue never fills.
    """
    last = int(slices.step[-1])
    if last >= len(loop.step_s) - 1:
        return 0.0
    steps = np.unique(slices.step[(slices.step >= 0) & (slices.step < last)])[-_RECENT_STEPS:]
    recent = slices[np.isin(slices.step, steps)]
    device_s = recent.device_s.sum()
    if recent.drains.any() or device_s <= (1 + _IN_STEP) * recent.host_s.sum():
        return 0.0
    left_s = (len(loop.step_s) - last) * device_s / len(steps)
    left_s -= slices.device_s[slices.step == last].sum()
    host_s = (loop.end_ns - slices.start_ns[-1]) / 1e9 - slices.host_s[-1]
    return max(0.0, float(left_s - host_s))


def _stretch(host_s: Floats, device_s: Floats, like: Indices) -> Floats:
    """How many times as long each step is as the timed one that stands for it.

    It is 1 unless the device kept in step with the host there.
    """
    longer = host_s.sum(axis=1) / np.maximum(host_s[like].sum(axis=1), 1e-12)
    in_step = np.isclose(host_s.sum(axis=1), device_s.sum(axis=1), rtol=_IN_STEP)[like]
    return np.where(in_step & (longer < _ALIKE), np.maximum(longer, 1 / _ALIKE), 1)


def _pauses_s(missing_s: Floats, usual_s: Floats) -> Floats:
    """The host's untimed time, where it is well beyond the usual."""
    pause_s = np.maximum(0, missing_s - usual_s)
    pause_s[pause_s < (_ALIKE - 1) * usual_s.sum(axis=1, keepdims=True)] = 0
    return pause_s


def _by_step(slices: Slices, seconds: Floats, loop: Loop) -> Floats:
    cells = (slices.step * len(PHASES) + slices.phase)[slices.step >= 0]
    totals = np.bincount(cells, seconds[slices.step >= 0], loop.step_phase_ns.size)
    return totals.astype(np.float64).reshape(loop.step_phase_ns.shape)


def _share_fetches(loop: Loop, host_s: Floats, *tables: Floats) -> None:
    """Spread the time of a fetch for several steps over them, as the host's rows do. In place."""
    shared = has(loop.step_flags, RowFlag.SHARED_FETCH) & tables[0].any(axis=1)
    if (total_s := host_s[shared, DATA].sum()) > 0:
        for table in tables:
            table[shared, DATA] = table[shared, DATA].sum() * host_s[shared, DATA] / total_s


def _validation_weights(slices: Slices, loop: Loop) -> tuple[Floats, Floats]:
    """How many like it each validation slice stands for, and the time that has no slices.

    The batches that were not timed lie in gaps of known length between those that were. The second
    result is by phase, and holds a validation of which nothing is known.
    """
    weight, own = np.ones(len(slices.phase)), slices.phase == VALIDATION
    unsliced_s = np.zeros(len(PHASES))
    if not own.any():
        unsliced_s[VALIDATION] = loop.phase_s[VALIDATION]
        return weight, unsliced_s
    gap_ns = np.diff(slices.start_ns) - (slices.host_s[:-1] * 1e9).astype(np.int64)
    gap_s = gap_ns / 1e9 + slices.backlog_s[1:] - slices.end_backlog_s[:-1]
    inside = (slices.step[1:] < 0) & (slices.step[:-1] < 0)
    inside &= loop.is_validating(slices.start_ns[1:] - gap_ns // 2)
    usual = own & (slices.host_s <= _ONE_OFF * np.quantile(slices.host_s[own], _LONG_SLICES))
    weight[usual] += max(0.0, gap_s[inside].sum()) / max(slices.device_s[usual].sum(), 1e-12)
    return weight, unsliced_s


def _most_alike(
    loop: Loop, host_s: Floats, device_s: Floats, is_timed: Mask, warmup: int
) -> Indices:
    """For each step, the timed one of nearest length that updates alike and has the same top phase.

    A step with no such match, as in the warm-up, gets a typical one.
    """
    timed, length_s = np.flatnonzero(is_timed), host_s.sum(axis=1)
    typical = timed[np.argsort(device_s[timed].sum(axis=1))[len(timed) // 2]]
    like = np.full(len(host_s), typical)
    kinds: NDArray[np.intp] = host_s.argmax(axis=1) * 2 + has(loop.step_flags, RowFlag.UPDATED)
    kinds[:warmup] = -1
    for kind in np.unique(kinds[timed]).tolist():
        known = timed[kinds[timed] == kind]
        known = known[np.argsort(length_s[known])]
        middles_s = (length_s[known[1:]] + length_s[known[:-1]]) / 2
        like[kinds == kind] = known[np.searchsorted(middles_s, length_s[kinds == kind])]
    return like
