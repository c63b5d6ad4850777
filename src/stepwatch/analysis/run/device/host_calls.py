"""Sorts a loop's samples by what the host was doing for the device."""

from dataclasses import dataclass, replace

import numpy as np

from stepwatch.analysis.run.device import calls
from stepwatch.analysis.run.device.cover import HostCover
from stepwatch.analysis.run.device.timeline import DeviceTimeline
from stepwatch.analysis.run.loop import Mask, ratio
from stepwatch.analysis.run.plain_code import plain_code
from stepwatch.analysis.run.samples import Samples
from stepwatch.store.rows import BACKWARD, ENVIRONMENT, FORWARD, OTHER, PHASES
from stepwatch.store.samples import State

_MOSTLY_NATIVE = 0.8  # of a stack's samples. In the rest, another thread had the GIL
_STANDS_OUT = 2  # times the phase's other calls, which no mere launch does
_AROUND_A_WAIT = 0.1  # of its line, the most that the launches beside a wait take
_USUAL_PYTHON, _LEAST_PYTHON = 0.25, 0.08  # of the time that launching a model takes
_MIN_SAMPLES = 40  # in which the usual share seldom comes to the least by chance
_MOST_BACKWARD = 5  # times the forward pass's launching. Recomputing activations comes to 3
_FAR_AHEAD = 0.25  # of the device's time. A host that takes less has not waited for it
_STILL_QUEUED = 0.3  # of the backward pass's kernels, which is most of the forward pass's
# The quantile of the model's samples that stands for its first launch. It is not the median, since
# a loss can be a module too, and comes after a wait for the model.
_MODEL_BEGINS = 0.9


@dataclass(frozen=True)
class HostCalls:
    """What the host was doing for the device, as masks over the rows of a `HostCover`."""

    plain: Mask  # in no tensor code
    native: Mask  # inside a tensor operation, as opposed to the Python around it
    reads: Mask  # in one that is known to wait for a result
    copies: Mask
    may_sync: Mask  # in any that might
    is_long: Mask  # exposed for far longer than launching takes: it waits, copies or computes
    computes: Mask  # in a long call that is not known to wait, and so may run on the CPU
    is_held: Mask  # in launches that a full queue, or a wait inside torch, holds up
    leads: Mask  # before the model's first launch


def in_native_calls(samples: Samples) -> Mask:
    """The samples in a tensor operation or a wait for the device, both of which release the GIL."""
    released = ~samples.in_state(State.GIL_HELD)
    usually = ratio(*(np.bincount(samples.stack, x).astype(float) for x in (released, None)))
    found: Mask = released | (usually[samples.stack] >= _MOSTLY_NATIVE)
    return found


def host_calls(timeline: DeviceTimeline, cover: HostCover, passes_idle: bool) -> HostCalls:
    """Sort a loop's samples.

    `passes_idle` is whether the driver saw no kernel run in most of the two passes' time.
    """
    samples = cover.samples
    released = cover.rows(in_native_calls(samples))
    reads, copies = released & cover.where(calls.reads), released & cover.where(calls.copies)
    # A simulator may run on the device or not, just as other code between the passes may.
    phase = np.where(samples.in_phases(ENVIRONMENT), np.uint8(OTHER), samples.phase)
    plain = cover.rows(plain_code(replace(samples, phase=phase)))
    plain &= ~(released & cover.where(calls.handles_tensors))
    plain = (plain | cover.where(calls.in_loader)) & ~reads & ~copies
    native = released & ~plain
    may_sync = reads | copies | (native & ~cover.where(calls.only_launches))

    exposed_s, named = cover.exposed_s, reads | copies
    own_s = np.where(
        named, cover.by_phase(exposed_s * named)[cover.phase], cover.by_line(exposed_s)
    )
    rest_s = cover.by_phase(exposed_s * ~plain)[cover.phase] - own_s
    is_no_wait = _in_working_calls(timeline, cover, named)
    # One line may hold all of a model's launches, as in a recurrence, and so stand out.
    launches = _matched_by_backward(timeline, cover, native & ~named) & (is_no_wait | passes_idle)
    suspects = may_sync & ~launches
    is_long = suspects & (own_s > _STANDS_OUT * rest_s)
    computes = is_long & is_no_wait
    leads = _leading(timeline, cover)
    is_held = _held_up(timeline, cover, plain, native, suspects, named | is_long | leads)
    is_held &= not (passes_idle and timeline.keeps_up_with_backward)
    return HostCalls(plain, native, reads, copies, may_sync, is_long, computes, is_held, leads)


def _in_working_calls(timeline: DeviceTimeline, cover: HostCover, named: Mask) -> Mask:
    """The samples on lines that work, and do not wait.

    A wait is spent in one call, so a line whose other calls take long too is no wait.
    """
    called = cover.where(calls.called) & ~named
    called_s, line_s = cover.by_line(cover.exposed_s * called), cover.by_line(cover.exposed_s)
    # In a full queue, every call of a line is held up alike.
    spread = (called_s > _AROUND_A_WAIT * line_s) & ~timeline.may_end_behind[cover.phase]
    found: Mask = called | (spread & ~named)
    return found


def _matched_by_backward(timeline: DeviceTimeline, cover: HostCover, unnamed: Mask) -> Mask:
    """The forward pass's lines that took less than a backward pass that may be all launches."""
    backward_s = cover.by_phase(cover.host_s * unnamed)[BACKWARD] * timeline.keeps_up_with_backward
    found: Mask = unnamed & (cover.phase == FORWARD) & (cover.by_line(cover.host_s) < backward_s)
    return found


def _held_up(
    timeline: DeviceTimeline,
    cover: HostCover,
    plain: Mask,
    native: Mask,
    suspects: Mask,
    others: Mask,
) -> Mask:
    """The launches of a pass that took far longer than launching does.

    `others` are known to be no launches, and `suspects` may be waits. A large model fills the
    queue in every step, so no step shows how fast it could be.
    """
    phase, host_s = cover.phase, cover.host_s * ~plain
    phase_s = cover.by_phase(host_s)
    launching = ~(others | (suspects & (cover.by_line(host_s) > phase_s[phase] / 2)))
    forward_s = cover.by_phase(host_s * launching)[FORWARD]
    # The Python between two launches takes the same time, however long each is held up.
    python_s = cover.by_phase(host_s * launching * ~native)[FORWARD]
    sampled = launching & (phase == FORWARD) & cover.rows(cover.samples.state != 0)
    # Samples can lack it by chance, but a full queue always leaves the device behind.
    may_be_full = timeline.may_end_behind[FORWARD]
    is_held = np.zeros(len(PHASES), bool)
    if may_be_full and sampled.sum() >= _MIN_SAMPLES and python_s < _LEAST_PYTHON * forward_s:
        is_held[FORWARD], forward_s = True, max(python_s, 1e-9) / _USUAL_PYTHON
    # A backward pass is one call, whose launches take about as long as the forward pass's.
    is_held[BACKWARD] = phase_s[BACKWARD] > _MOST_BACKWARD * forward_s > 0
    is_held &= phase_s > _FAR_AHEAD * timeline.total_s
    found: Mask = is_held[phase] & native & (launching | (phase == BACKWARD)) & ~others
    return found


def _leading(timeline: DeviceTimeline, cover: HostCover) -> Mask:
    """The forward pass's samples on lines that run before the model's first launch."""
    in_forward, in_model = cover.phase == FORWARD, cover.where(lambda stack: stack.in_model)
    in_model &= ~cover.where(calls.moves_inputs)
    is_placed = in_forward & ~np.isnan(cover.before_end_s)
    if not (is_placed & in_model).any():
        # Its launches were too brief for a sample. They came last if they are still queued.
        queued_s = timeline.by_phase(timeline.slices.end_backlog_s)[FORWARD]
        is_queued = queued_s > _STILL_QUEUED * timeline.total_s[BACKWARD] > 0
        outside: Mask = in_forward & ~in_model & ~cover.is_unsampled
        return outside & bool(is_queued)
    model_begins_s = np.quantile(cover.before_end_s[is_placed & in_model], _MODEL_BEGINS)
    is_earlier = cover.before_end_s > model_begins_s
    # Only exposed time counts, since one line can hold a call before the model's and one after it.
    placed_s = cover.exposed_s * is_placed
    earlier_s, all_s = cover.by_line(placed_s * is_earlier), cover.by_line(placed_s)
    leads: Mask = in_forward & ~in_model & (earlier_s > all_s / 2)
    return leads
