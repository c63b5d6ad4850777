"""Sorts a loop's samples by what the host was doing for the device."""

from dataclasses import dataclass

import numpy as np

from stepwatch.analysis.device import calls
from stepwatch.analysis.device.cover import Cover, ratio
from stepwatch.analysis.loop import Mask
from stepwatch.analysis.plain_code import plain_code
from stepwatch.analysis.samples import Samples
from stepwatch.store.rows import FORWARD
from stepwatch.store.samples import State

_MOSTLY_NATIVE = 0.8  # of a stack's samples. In the rest, another thread had the GIL
_STANDS_OUT = 2  # times the phase's other calls, which no mere launch does


@dataclass(frozen=True)
class HostCalls:
    """Masks over the rows of a `Cover`."""

    plain: Mask  # in no tensor code
    native: Mask  # inside a tensor operation, as opposed to the Python around it
    reads: Mask  # in one that is known to wait for a result
    copies: Mask
    may_sync: Mask  # in any that might
    is_long: Mask  # exposed for far longer than launching takes: it waits, copies or computes
    leads: Mask  # before the model's first launch


def in_native_calls(samples: Samples) -> Mask:
    """Tensor operations release the GIL, and so does every wait for the device."""
    released = ~samples.in_state(State.GIL_HELD)
    usually = ratio(*(np.bincount(samples.stack, x).astype(float) for x in (released, None)))
    found: Mask = released | (usually[samples.stack] >= _MOSTLY_NATIVE)
    return found


def host_calls(cover: Cover) -> HostCalls:
    samples = cover.samples
    released = cover.rows(in_native_calls(samples))
    reads, copies = released & cover.where(calls.reads), released & cover.where(calls.copies)
    plain = cover.rows(plain_code(samples)) & ~(released & cover.where(calls.handles_tensors))
    plain = (plain | cover.where(calls.in_loader)) & ~reads & ~copies
    native = released & ~plain
    may_sync = reads | copies | (native & ~cover.where(calls.only_launches))

    exposed_s, named = cover.exposed_s, reads | copies
    own_s = np.where(
        named, cover.by_phase(exposed_s * named)[cover.phase], cover.by_line(exposed_s)
    )
    rest_s = cover.by_phase(exposed_s * ~plain)[cover.phase] - own_s
    is_long = may_sync & (own_s > _STANDS_OUT * rest_s)
    return HostCalls(plain, native, reads, copies, may_sync, is_long, _leading(cover))


def _leading(cover: Cover) -> Mask:
    """Of the lines outside the model, those that lie further from the forward pass's end."""
    in_forward, in_model = cover.phase == FORWARD, cover.where(lambda stack: stack.in_model)
    in_model &= ~cover.where(calls.moves_inputs)
    is_placed = in_forward & ~np.isnan(cover.before_end_s)
    if not (is_placed & in_model).any():
        return np.zeros(len(in_forward), bool)
    is_earlier = cover.before_end_s > np.median(cover.before_end_s[is_placed & in_model])
    earlier, placed = (
        cover.by_line((is_placed & x).astype(float)) for x in (is_earlier, ~in_model)
    )
    leads: Mask = in_forward & ~in_model & (earlier > placed / 2)
    return leads
