"""Begins a loop at its first rollout or evaluation, which no hook tells from start-up."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stepwatch.analysis.run.loop import Loop, Mask
from stepwatch.analysis.run.roles.sample_roles import Roles
from stepwatch.analysis.run.roles.statements import Place, Statements, is_training
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.stacks import Stack
from stepwatch.store.rows import OTHER, PHASES, VALIDATION

_LEAST_EARLY_SAMPLES = 2  # before the first step, for the loop to have begun by then


def early_samples(samples: Samples, statements: Statements, roles: Roles, is_inside: Mask) -> Mask:
    """The samples before the first step that already run the loop's own code."""
    evaluators = {
        stack.outside_model.own[-1][:2]
        for stack in samples.seconds_by(lambda x: x, is_inside & (roles.phase == VALIDATION))
        if stack.in_model and stack.outside_model.own
    }

    def is_in_the_loop(stack: Stack) -> bool:
        return any(frame[:2] in evaluators for frame in stack.own) or any(
            Place(flow, other) in statements.training
            for flow, at in statements.path(stack)
            if Place(flow, at) not in statements.training
            for body in flow.loops_around(at)[-1:]
            for other in body
        )

    collecting = roles.is_collecting
    belongs = (collecting | samples.where(is_in_the_loop))[~is_inside]
    votes = np.cumsum(np.where(belongs, 1, -1)[::-1])[::-1]
    early = ~is_inside & (np.arange(len(samples)) >= (votes.argmax() if belongs.any() else 0))
    is_telling = early & (collecting | samples.where(lambda stack: stack.in_model))
    found: Mask = early & (votes.max(initial=0) > 0 and is_telling.sum() >= _LEAST_EARLY_SAMPLES)
    return found


def early_phases(samples: Samples, roles: Roles) -> NDArray[np.int64]:
    has_role = roles.is_collecting
    calling = samples.where(lambda stack: stack.in_model) & ~has_role
    evaluators = set(samples.seconds_by(lambda x: x.outside_model.own[-1:], calling))
    names = {frames[0].function for frames in evaluators if frames}
    names -= samples.functions(samples.where(is_training))
    evaluating = calling | samples.where(lambda x: any(y.function in names for y in x.own))
    return np.where(has_role, roles.phase, np.where(evaluating, VALIDATION, OTHER))


def begun_earlier(loop: Loop, samples: Samples, phase: NDArray[np.int64], early: Mask) -> Loop:
    first = int(early.argmax())
    start_ns = int(samples.time_ns[first] - min(samples.weight_s[first : first + 2]) * 1e9 / 2)
    sampled_s = np.bincount(phase[early], samples.weight_s[early], len(PHASES))
    added_s = sampled_s * (loop.start_ns - start_ns) / 1e9 / sampled_s.sum()
    step_s, starts = loop.step_s.copy(), loop.step_start_ns.copy()
    step_ns = loop.step_phase_ns.copy()
    step_s[:1] += added_s.sum() - added_s[VALIDATION]
    step_ns[:1] += (added_s * 1e9).astype(np.float32)
    starts[:1] = start_ns
    return replace(
        loop,
        start_ns=start_ns,
        phase_s=loop.phase_s + added_s,
        step_s=step_s,
        step_start_ns=starts,
        step_phase_ns=step_ns,
    )
