"""Tells the episodes and the generation that only evaluate from those that make training data.

In doubt it is a rollout, since advice to do that less often would change what is learned.
"""

import numpy as np

from stepwatch.analysis.run.loop import Loop, Mask
from stepwatch.analysis.run.roles.statements import Place, Statements, within
from stepwatch.analysis.run.samples import Samples
from stepwatch.store.rows import ENVIRONMENT, ROLLOUT

_RARE = 2  # times the median step, for a step with generation to be no usual one
_FAR_OFTENER = 3  # times, for rollouts to feed training though another loop ran before them too
_LEAST_SAMPLES, _LONG = 3, 1.5  # in all and in a step, for a loop to be a whole evaluation


def episodes_evaluate(
    samples: Samples, loop: Loop, own: Mask, others: list[Mask], collecting: Mask
) -> bool:
    """They do if another loop, which runs as often or more, feeds training; or if none does."""

    def steps_with(mask: Mask) -> int:
        return len(np.unique(samples.step[mask]))

    is_early = samples.time_ns[own] < _updates_ns(loop)[0]
    if own.sum() < max(_LEAST_SAMPLES, _LONG * steps_with(own)) or is_early.all():
        return False
    if not others and _training_does_without(samples, loop, own, collecting):
        return True
    # A hook times even those rollouts that are too short to be sampled.
    per_step = np.median(np.unique(samples.step[own], return_counts=True)[1])
    stepping = np.count_nonzero(loop.step_phase_ns[:, ENVIRONMENT])
    if per_step >= _LEAST_SAMPLES and stepping >= _FAR_OFTENER * steps_with(own):
        return True
    least = steps_with(own) * (_FAR_OFTENER if is_early.any() else 1)
    return any(steps_with(each) >= least for each in others)


def generation_evaluates(samples: Samples, loop: Loop, own: Mask, statements: Statements) -> bool:
    """It does if training began without it, or can't be using it."""
    commonest = next(iter(samples.seconds_by(lambda stack: stack, own)))
    is_shown = any(_is_only_shown(place, statements) for place in statements.path(commonest))
    return is_shown or _training_does_without(samples, loop, own, own)


def _training_does_without(samples: Samples, loop: Loop, own: Mask, collecting: Mask) -> bool:
    if not len(loop.step_s):
        return False
    (first_ns, last_ns), times_ns = _updates_ns(loop), samples.time_ns[own]
    is_early = (samples.time_ns[collecting] < first_ns).any() or loop.step_phase_ns[0, ROLLOUT] > 0
    if loop.is_validating(times_ns).mean() > 0.5:  # on batches that are not trained on
        return bool(not is_early or times_ns.max() > last_ns)
    step_ns = loop.step_phase_ns.sum(axis=1)
    is_rare = np.median(step_ns[samples.step[own]]) > _RARE * np.median(step_ns)
    return bool(is_rare and not is_early)


def _updates_ns(loop: Loop) -> tuple[int, int]:
    second_step_ns = int(loop.step_start_ns[:2].max(initial=loop.start_ns))
    return loop.updates_ns or (second_step_ns, loop.end_ns)


def _is_only_shown(place: Place, statements: Statements) -> bool:
    """Whether it runs now and then in the training loop, and no other call reads its result."""
    flow, at = place
    each, training = flow.statements, within(flow, statements.training)
    is_in_the_loop = any(not training.isdisjoint(body) for body in flow.loops_around(at))
    if at in training or not (is_in_the_loop and each[at].is_conditional):
        return False
    calls = within(flow, statements.calling) - {at}
    read = {x for call in calls for y in {call, *flow.feeders_of(call)} for x in each[y].reads}
    models = {x for call in calls for x in each[call].reads} & set(each[at].reads)
    users = (each[x] for x in {at, *flow.users_of([at], len(each))})
    changed = {x for user in users for x in (*user.writes, user.receiver)} - models - {0}
    # What outlives the call may be read anywhere.
    return changed.isdisjoint(read) and min(changed, default=0) >= 0
