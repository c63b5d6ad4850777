"""Gives samples the phases that no hook can see, by what their statements do in the loop.

Those are hand-written rollouts and environments, the making of batches without a loader, and the
part of a known environment's loop that is not acting.
"""

from collections import defaultdict
from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwatch.analysis.run.closed_loops import closed_loops
from stepwatch.analysis.run.flow import FunctionFlow
from stepwatch.analysis.run.loop import COLLECTING, Loop, Mask
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.run.statements import Place, Statements, is_generating, is_training
from stepwatch.analysis.stacks import Stack
from stepwatch.store.records import Function
from stepwatch.store.rows import DATA, ENVIRONMENT, FORWARD, OTHER, PHASES, ROLLOUT, VALIDATION
from stepwatch.store.samples import COPYING_CALLS

GAPS = (FORWARD, OTHER, VALIDATION, ROLLOUT)  # which the hooks name only by what surrounds them
_RARE = 2  # times the median step, for a step with generation to be no usual one
_FAR_OFTENER = 3  # times, for rollouts to feed training though another loop ran before them too
_LEAST_SAMPLES, _LONG = 3, 1.5  # in all and in a step, for a loop to be a whole evaluation


class _Role(NamedTuple):
    """The phase of a stack, and the rollout that it is in, known by the way to its loop."""

    phase: int
    rollout: Hashable = None
    has_environment: bool = False


class Roles:
    """The phase of each sample. `samples` have the recorded ones, and may begin before the loop."""

    def __init__(
        self, samples: Samples, statements: Statements, loop: Loop, is_guided: bool, on_device: bool
    ) -> None:
        self._samples, self._statements, self._loop = samples, statements, loop
        self._on_device, self._has_loader = on_device, is_guided or loop.has_fetches
        self._is_hooked = bool(loop.phase_s[ENVIRONMENT])
        self._acting_lines = _acting_lines(samples) if self._is_hooked else {}
        self._updating = _updating_functions(samples)
        self.closed = [] if self._is_hooked else closed_loops(statements, loop.trains)
        self._closed_at = {
            Place(each.call.flow, at): (each, phase)
            for each in self.closed
            for at, phase in each.phases.items()
        }
        self._simulators = {
            helper
            for stack in samples.stacks
            for place in statements.path(stack)
            if self._closed_at.get(place, (None, None))[1] == ENVIRONMENT and not stack.in_model
            if (helper := statements.helper_of(stack, place)) and _is_own(stack, helper)
        }
        self._around_the_passes = cache(self._phases_around_the_passes)

        kinds, kind = np.unique(samples.stack * len(PHASES) + samples.phase, return_inverse=True)
        roles = [
            self._role(samples.stacks[stack], phase)
            for stack, phase in (divmod(each, len(PHASES)) for each in kinds.tolist())
        ]
        self.phase: NDArray[np.int64] = np.array([x.phase for x in roles], np.int64)[kind]
        self.in_rollout: Mask = np.array([x.rollout is not None for x in roles], bool)[kind]
        if loop.trains and not is_guided:
            rollouts = {
                key: np.array([x[1:] == key for x in roles], bool)[kind]
                for key in {x[1:] for x in roles if x.rollout is not None}
            }
            playing = [mask for (_, has_environment), mask in rollouts.items() if has_environment]
            for (_, has_environment), mask in rollouts.items():
                if self._evaluates(mask, playing) if has_environment else self._only_shows(mask):
                    self.phase[mask] = VALIDATION

    def _role(self, stack: Stack, phase: int) -> _Role:
        if phase not in (*GAPS, ENVIRONMENT) or (
            stack.under_trainer is not stack and phase == VALIDATION
        ):
            return _Role(phase)
        if phase == ROLLOUT and (is_generating(stack) or not self._is_hooked):
            return _Role(
                phase,
                tuple(x[:2] for x in stack.outside_model.own[:8]) if is_generating(stack) else None,
            )
        role = self._when_hooked(stack, phase) if self._is_hooked else self._when_by_hand(stack)
        if role:
            return role
        if phase == ROLLOUT and self._acting_lines and not stack.in_model:
            return _Role(OTHER)
        if phase == FORWARD and not (self._has_loader or stack.in_model):
            return _Role(self._without_a_loader(stack))
        return _Role(phase)

    def _when_hooked(self, stack: Stack, phase: int) -> _Role | None:
        frames = stack.outside_model.frames
        for depth in reversed(range(len(frames))):
            function, line, *_ = frames[depth]
            if function in self._acting_lines:
                is_acting = line in self._acting_lines[function] or stack.in_model
                if phase in (FORWARD, VALIDATION) and function in self._updating:
                    return None
                own = phase if phase == ENVIRONMENT else ROLLOUT if is_acting else OTHER
                places = self._statements.path(Stack(frames[depth : depth + 1]))
                loops = tuple(each for x in places for each in x.flow.loops_around(x.at)[:1])
                return _Role(own, (function, loops, *(x[:2] for x in frames[:depth])), True)
        return None

    def _when_by_hand(self, stack: Stack) -> _Role | None:
        path = self._statements.path(stack)
        for depth in reversed(range(len(path))):
            if found := self._closed_at.get(path[depth]):
                closed, phase = found
                phase = ROLLOUT if phase == ENVIRONMENT and stack.in_model else phase
                loops = closed.call.flow.loops_around(closed.call.at)[:1]
                return _Role(
                    phase, (closed.call.flow, *loops, *path[:depth]), closed.has_environment
                )
        # The same simulator elsewhere: a reset, or the filling of a buffer by random actions.
        if not stack.in_model and any(
            _helper_key(x.function) in self._simulators for x in stack.own
        ):
            return _Role(ENVIRONMENT)
        return None

    def _without_a_loader(self, stack: Stack) -> int:
        for place in reversed(self._statements.path(stack)):
            if phases := self._around_the_passes(place.flow):
                phase = phases.get(place.at, FORWARD)
                # A copy on the loop's own line waits for the device, and makes no batch.
                is_copy = self._on_device and stack.callee.partition(".")[2] in COPYING_CALLS
                is_inline = not self._statements.helper_of(stack, place)
                return FORWARD if is_copy and is_inline else phase
        return FORWARD

    def _phases_around_the_passes(self, flow: FunctionFlow) -> dict[int, int]:
        """In a function that runs steps: what feeds the model is data, and the rest is other."""
        statements = self._statements

        def own(places: set[Place]) -> set[int]:
            return {each.at for each in places if each.flow is flow}

        calling = own(statements.calling)
        collecting = own(statements.collecting) | {
            at
            for x in self.closed
            for at, phase in x.phases.items()
            if x.call.flow is flow and phase in COLLECTING
        }
        training = own(statements.training) if self._loop.trains else calling
        # With no backward pass, the lines after the model's call are where its kernels are waited for.
        is_serving = training and not self._on_device and flow.loops_around(min(training))
        if not (training if self._loop.trains else is_serving):
            return {}
        passes = {
            at
            for at in calling - collecting
            if at in training or not training.isdisjoint(flow.users_of([at], max(training) + 1))
        }
        with_gradients = {at for at in passes if not statements.lacks_gradients(Place(flow, at))}
        if not passes:
            return {}
        first, last = min(with_gradients or passes), max(training)
        results = flow.users_of(calling | collecting, len(flow.statements))
        feeders = {each for at in passes for each in flow.feeders_of(at)} - results
        phases = {}
        for at in set(range(len(flow.statements))) - calling - training:
            if at in feeders and (
                at < first or statements.calls_a_helper(Place(flow, at)) or at > last
            ):
                phases[at] = DATA
            elif not first <= at <= last:
                phases[at] = OTHER
        return phases

    # Rollouts that training does not use

    def _updates_ns(self) -> tuple[int, int]:
        loop = self._loop
        starts = loop.step_start_ns
        return loop.updates_ns or (int(starts[:2].max(initial=loop.start_ns)), loop.end_ns)

    def _evaluates(self, mask: Mask, playing: list[Mask]) -> bool:
        """Episodes are an evaluation if another loop, which runs as often or more, feeds training."""
        samples = self._samples
        steps, is_early = (
            len(set(samples.step[mask].tolist())),
            samples.time_ns < self._updates_ns()[0],
        )
        if mask.sum() < max(_LEAST_SAMPLES, _LONG * steps) or is_early[mask].all():
            return False
        least = steps * (_FAR_OFTENER if is_early[mask].any() else 1)
        others = (each for each in playing if each is not mask)
        return any(len(set(samples.step[each].tolist())) >= least for each in others)

    def _only_shows(self, mask: Mask) -> bool:
        """Generation is a validation if training began without it, or can't be using it."""
        samples, loop = self._samples, self._loop
        first_ns, last_ns = self._updates_ns()
        if not len(loop.step_s) or self._is_unused(mask):
            return bool(len(loop.step_s))
        times_ns, steps = samples.time_ns[mask], samples.step[mask]
        is_early = times_ns.min() < first_ns or loop.step_phase_ns[0, ROLLOUT] > 0
        if loop.is_validating(times_ns).mean() > 0.5:
            return bool(not is_early or times_ns.max() > last_ns)
        step_ns = loop.step_phase_ns.sum(axis=1)
        return bool(not is_early and np.median(step_ns[steps]) > _RARE * np.median(step_ns))

    def _is_unused(self, mask: Mask) -> bool:
        """Whether it runs under a condition in the training loop, and its result feeds no pass."""
        statements = self._statements
        stack = next(iter(self._samples.seconds_by(lambda stack: stack, mask)))
        for flow, at in statements.path(stack):
            training = {each.at for each in statements.training if each.flow is flow}
            is_in_the_loop = any(not training.isdisjoint(x) for x in flow.loops_around(at))
            if at not in training and is_in_the_loop and flow.statements[at].is_conditional:
                using = [
                    flow.statements[x] for x in {at, *flow.users_of([at], len(flow.statements))}
                ]
                written = {x for each in using for x in (*each.writes, each.receiver)} - {0}
                passes = {x.at for x in statements.calling if x.flow is flow and x.at != at}
                read = {
                    x
                    for y in passes
                    for z in {y, *flow.feeders_of(y)}
                    for x in flow.statements[z].reads
                }
                models = {x for y in passes for x in flow.statements[y].reads} & set(
                    flow.statements[at].reads
                )
                return (written - models).isdisjoint(read) and min(written, default=0) >= 0
        return False


def _helper_key(function: Function) -> tuple[str, str]:
    return function.file, function.qualified_name.rpartition(".")[0] or function.name


def _is_own(stack: Stack, helper: tuple[str, str]) -> bool:
    """Whether it is the user's, and no method of the class that runs the loop."""
    keys = [_helper_key(frame.function) for frame in stack.own]
    return helper in keys and keys.index(helper) > 0 and not helper[1].endswith("<locals>")


def _updating_functions(samples: Samples) -> set[Function]:
    training = ~samples.in_phases(*GAPS, ENVIRONMENT, DATA) & samples.where(is_training)
    stacks = samples.seconds_by(lambda stack: stack, training)
    return {frame.function for stack in stacks for frame in stack.frames}


def _acting_lines(samples: Samples) -> dict[Function, set[int]]:
    """In each function that calls both: the lines from the model's call to the environment's."""
    stepping: defaultdict[Function, set[int]] = defaultdict(set)
    for stack in samples.seconds_by(lambda stack: stack, samples.in_phases(ENVIRONMENT)):
        names = [frame.function.name in ("step", "reset") for frame in stack.frames]
        for frame in stack.frames[: len(names) - names[::-1].index(True) - 1] if any(names) else ():
            stepping[frame.function].add(frame.line)
    lines: defaultdict[Function, set[int]] = defaultdict(set)
    acting = samples.in_phases(ROLLOUT) & samples.where(lambda stack: stack.in_model)
    for stack in samples.seconds_by(lambda stack: stack, acting):
        for function, line, *_ in reversed(stack.outside_model.frames):
            if function in stepping and line not in stepping[function]:
                until = min((each for each in stepping[function] if each > line), default=line + 1)
                lines[function] |= set(range(line, until))
                break
    return dict(lines)
