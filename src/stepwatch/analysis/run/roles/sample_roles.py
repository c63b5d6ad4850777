"""Gives each of a loop's samples its phase, by the recorded one and by its statements' roles."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwatch.analysis.run.loop import COLLECTING, Loop, Mask
from stepwatch.analysis.run.roles.batches import around_the_passes
from stepwatch.analysis.run.roles.closed_loops import ClosedLoop, closed_loops
from stepwatch.analysis.run.roles.evaluations import evaluations
from stepwatch.analysis.run.roles.flow import FunctionFlow
from stepwatch.analysis.run.roles.rollouts import (
    HandWrittenRollouts,
    HookedRollouts,
    Rollout,
    StackRole,
)
from stepwatch.analysis.run.roles.statements import Place, Statements, is_generating
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.stacks import Stack
from stepwatch.store.rows import DATA, ENVIRONMENT, FORWARD, OTHER, PHASES, ROLLOUT, VALIDATION
from stepwatch.store.samples import COPYING_CALLS

_OPEN = (FORWARD, OTHER, VALIDATION, *COLLECTING)  # the phases that a role can change


class Roles(NamedTuple):
    """What each sample turns out to be, with the hand-written rollouts that were found."""

    phase: NDArray[np.int64]
    in_rollout: Mask  # or in an evaluation of that form
    closed: list[ClosedLoop]

    @property
    def is_collecting(self) -> Mask:
        found: Mask = self.in_rollout | np.isin(self.phase, COLLECTING)
        return found


def roles_of(
    samples: Samples, statements: Statements, loop: Loop, *, is_guided: bool, on_device: bool
) -> Roles:
    """`samples` have the recorded phases, and may begin before the loop."""
    is_hooked = bool(loop.phase_s[ENVIRONMENT])
    closed = [] if is_hooked else closed_loops(statements, loop.trains)
    rollouts = (
        HookedRollouts(samples, statements, is_guided)
        if is_hooked
        else HandWrittenRollouts(samples, statements, closed)
    )
    # With no backward pass, the lines after the model's call are where its kernels are waited for.
    divides = not (is_guided or loop.has_fetches or (on_device and not loop.trains))
    without_a_loader = _divider(statements, closed, loop.trains, on_device)

    def role(stack: Stack, phase: int) -> StackRole:
        if phase not in _OPEN or (is_guided and phase == VALIDATION):
            return StackRole(phase)
        if phase == ROLLOUT and is_generating(stack):
            way = tuple(frame[:2] for frame in stack.outside_model.own)
            return StackRole(phase, Rollout(way[-1:], way[:-1], has_environment=False))
        if found := rollouts.role(stack, phase):
            return found
        is_divided = divides and phase == FORWARD and not stack.in_model
        return StackRole(without_a_loader(stack) if is_divided else phase)

    kinds, kind = np.unique(samples.stack * len(PHASES) + samples.phase, return_inverse=True)
    roles = [role(samples.stacks[x // len(PHASES)], x % len(PHASES)) for x in kinds.tolist()]
    phase = np.array([each.phase for each in roles], np.int64)[kind]
    masks = {
        key: np.array([each.rollout == key for each in roles], bool)[kind]
        for key in {each.rollout for each in roles if each.rollout}
    }
    if loop.trains and not is_guided:
        collecting = np.isin(phase, COLLECTING)
        for own in evaluations(samples, loop, masks, collecting, statements):
            phase[own] = VALIDATION
    return Roles(phase, np.array([x.rollout is not None for x in roles], bool)[kind], closed)


def _divider(
    statements: Statements, closed: list[ClosedLoop], trains: bool, on_device: bool
) -> Callable[[Stack], int]:
    collecting = statements.collecting | {
        Place(each.call.flow, at)
        for each in closed
        for at, phase in each.phases.items()
        if phase in COLLECTING
    }

    @cache
    def phases_in(flow: FunctionFlow) -> dict[int, int]:
        return around_the_passes(flow, statements, collecting, trains)

    def phase_of(stack: Stack) -> int:
        for place in reversed(statements.path(stack)):
            if phases := phases_in(place.flow):
                if place not in collecting and statements.makes_an_argument(stack, place):
                    return DATA
                # A copy on the loop's own line waits for the device, and makes no batch.
                is_copy = on_device and stack.callee.partition(".")[2] in COPYING_CALLS
                is_inline = not statements.helper_of(stack, place)
                return FORWARD if is_copy and is_inline else phases.get(place.at, FORWARD)
        return FORWARD

    return phase_of
