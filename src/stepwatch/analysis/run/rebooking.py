"""Moves a loop's time to the phases that its samples show, and adds what the watched calls say.

Each step's time is exact. Samples only divide it, among steps of about the same length.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stepwatch.analysis.run.loop import COLLECTING, Acting, Floats, Loop, Mask, has
from stepwatch.analysis.run.roles import Roles
from stepwatch.analysis.run.samples import Samples, thread_samples
from stepwatch.analysis.run.statements import Place, Statements, is_training
from stepwatch.analysis.stacks import Stack
from stepwatch.store.reader import StoredProcess
from stepwatch.store.records import CallSite, ModelCalls
from stepwatch.store.rows import ENVIRONMENT, OTHER, PHASES, ROLLOUT, VALIDATION, RowFlag

_LEAST_EARLY_SAMPLES = 2  # before the first step, for the loop to have begun by then
_MOST_PASSES_A_STEP = 4  # so a place with fewer calls than that allows runs only in some steps
_SAME_SIZE = 0.02  # by which two places' mean batches may differ


def with_roles(process: StoredProcess, thread: int, loop: Loop, since_ns: int) -> Loop:
    """`since_ns` is the earliest that the loop may turn out to have begun."""
    if not (process.flows or loop.phase_s[COLLECTING].any()):
        return loop
    if process.trainer or loop.is_marked or loop.phase_s[ENVIRONMENT]:
        since_ns = loop.start_ns  # which hooks have seen
    samples = thread_samples(process, thread, since_ns, loop.end_ns)
    validating = loop.is_validating(samples.time_ns)
    samples.phase = loop.as_reported(samples.phase, validating)
    samples.step = loop.step_at(samples.time_ns)
    calls = _watched(process, since_ns, loop.end_ns)
    statements = Statements(samples, process.flows, calls)
    on_device = bool(process.threads[thread].slices_packed)
    roles = Roles(samples, statements, loop, bool(process.trainer), on_device)

    is_inside = samples.time_ns >= loop.start_ns
    early = _early(samples, statements, roles, is_inside) if loop.trains else is_inside & False
    phase = np.where(early, _early_phases(samples, roles), roles.phase)
    loop = _moved(loop, samples, phase, is_inside, validating)
    if early.any():
        loop = _begun_earlier(loop, samples, phase, early)
    changed = (is_inside | early) & (phase != samples.phase)
    loop = replace(loop, rebooked=(samples.time_ns[changed], phase[changed]))
    acting = [site for each in roles.closed for site in statements.sites.get(each.call, ())]
    if roles.closed and not any(x.has_environment for x in roles.closed) and loop.serves_requests:
        return _with_whole_requests(_with_acting(loop, acting, calls))
    return _with_sizes(_with_acting(loop, acting, calls), acting, calls)


def _watched(process: StoredProcess, since_ns: int, until_ns: int) -> list[ModelCalls]:
    latest = {each.since_ns: each for each in process.model_calls}
    begun = [each for each in latest.values() if each.since_ns <= until_ns]
    return [each for each in begun if each.time_ns >= since_ns] or begun[-1:]


def _moved(
    loop: Loop, samples: Samples, phase: NDArray[np.int64], is_inside: Mask, validating: Mask
) -> Loop:
    sources = np.unique(samples.phase[is_inside & (phase != samples.phase)]).tolist()
    if not sources:
        return loop
    # A last row holds the time that lies in no step.
    before_s = loop.step_phase_ns.astype(np.float64) / 1e9
    before_s = np.vstack([before_s, np.maximum(0, loop.phase_s - before_s.sum(axis=0))])
    row = np.where(validating, -1, samples.step)
    after_s = before_s.copy()
    for source in sources:
        own = is_inside & (samples.phase == source)
        shares = _shares(before_s[:, source], row[own], phase[own], samples.weight_s[own], source)
        after_s += shares * before_s[:, source, None]
        after_s[:, source] -= before_s[:, source]
    after_s = np.maximum(0, after_s)
    added_s = (after_s - before_s)[:-1, VALIDATION]
    still_validates = after_s[:-1, VALIDATION] > after_s[:-1].sum(axis=1) / 100
    is_unbounded = loop.unbounded_s and after_s[:, VALIDATION].sum() >= loop.unbounded_s / 2
    return replace(
        loop,
        phase_s=np.maximum(0, loop.phase_s + (after_s - before_s).sum(axis=0)),
        step_phase_ns=(after_s[:-1] * 1e9).astype(np.float32),
        step_s=np.maximum(0, loop.step_s - added_s),
        steps_with_validation=min(loop.steps_with_validation, int(still_validates.sum())),
        unbounded_s=loop.unbounded_s if is_unbounded else 0.0,
    )


def _shares(
    row_s: Floats, row: NDArray[np.intp], phase: NDArray[np.int64], weight_s: Floats, source: int
) -> Floats:
    """For each row, how its time in one phase is divided: as in the rows of about its length."""
    # Centred on the median, so that the usual steps are not cut in two.
    usual_s = np.median(row_s[row_s > 0]) if row_s.any() else 1
    size = np.round(np.log2(np.maximum(row_s, 1e-12) / usual_s) / 2)
    size[-1] = np.inf
    _, group = np.unique(size, return_inverse=True)
    seen_s = np.zeros((group.max() + 1, len(PHASES)))
    np.add.at(seen_s, (group[np.where(row_s[row] > 0, row, -1)], phase), weight_s)
    # With no sample, it stays, unless no sample at all shows that phase to be right.
    unseen = np.eye(len(PHASES))[source] if (phase == source).any() else seen_s.sum(axis=0)
    seen_s[~seen_s.any(axis=1)] = unseen
    shares: Floats = (seen_s / seen_s.sum(axis=1, keepdims=True))[group]
    return shares


def _early(samples: Samples, statements: Statements, roles: Roles, is_inside: Mask) -> Mask:
    """The samples of a first rollout or evaluation, which no hook tells from start-up."""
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

    collecting = roles.in_rollout | np.isin(roles.phase, COLLECTING)
    belongs = (collecting | samples.where(is_in_the_loop))[~is_inside]
    votes = np.cumsum(np.where(belongs, 1, -1)[::-1])[::-1]
    early = ~is_inside & (np.arange(len(samples)) >= (votes.argmax() if belongs.any() else 0))
    is_telling = early & (collecting | samples.where(lambda stack: stack.in_model))
    return early & (votes.max(initial=0) > 0) & (is_telling.sum() >= _LEAST_EARLY_SAMPLES)


def _early_phases(samples: Samples, roles: Roles) -> NDArray[np.int64]:
    has_role = roles.in_rollout | np.isin(roles.phase, COLLECTING)
    calling = samples.where(lambda stack: stack.in_model) & ~has_role
    evaluators = set(samples.seconds_by(lambda x: x.outside_model.own[-1:], calling))
    names = {frames[0].function for frames in evaluators if frames}
    updating = samples.seconds_by(lambda stack: stack, samples.where(is_training))
    names -= {frame.function for stack in updating for frame in stack.own}
    evaluating = calling | samples.where(lambda x: any(y.function in names for y in x.own))
    return np.where(has_role, roles.phase, np.where(evaluating, VALIDATION, OTHER))


def _begun_earlier(loop: Loop, samples: Samples, phase: NDArray[np.int64], early: Mask) -> Loop:
    first = int(early.argmax())
    start_ns = int(samples.time_ns[first] - min(samples.weight_s[first : first + 2]) * 1e9 / 2)
    sampled_s = np.bincount(phase[early], samples.weight_s[early], len(PHASES))
    added_s = sampled_s * (loop.start_ns - start_ns) / 1e9 / sampled_s.sum()
    step_s, starts, step_ns = (
        x.copy() for x in (loop.step_s, loop.step_start_ns, loop.step_phase_ns)
    )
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


def _with_acting(loop: Loop, sites: list[CallSite], calls: list[ModelCalls]) -> Loop:
    if not (sites and loop.phase_s[COLLECTING].any()):
        return loop
    if not loop.trains:
        rate = len(loop.step_s) / loop.wall_s if loop.serves_requests and loop.wall_s else None
        return replace(loop, acting=Acting(max(sites, key=lambda each: each.calls), rate))
    found = Acting(max(sites, key=lambda each: each.calls), None)
    for each in calls:
        own = [site for site in each.sites if any(site is other for other in sites)]
        if own and each.backwards and each.time_ns > each.since_ns:
            site = max(own, key=lambda site: site.calls)
            found = Acting(site, site.calls * 1e9 / (each.time_ns - each.since_ns))
    return replace(loop, acting=found)


def _with_sizes(loop: Loop, acting: list[CallSite], calls: list[ModelCalls]) -> Loop:
    """Give steps with no fetch the size of the model's input, if its callers agree on that."""
    if not calls or loop.has_fetches or loop.is_marked or not len(loop.step_s):
        return loop
    watched = calls[-1]
    sites = [x for x in watched.sites if x.takes_a_batch and all(x is not y for y in acting)]
    if loop.trains:
        passes = watched.backwards
        sites = [
            x
            for x in sites
            if x.has_gradients and passes / _MOST_PASSES_A_STEP <= x.calls <= passes
        ]
    elif loop.phase_s[ROLLOUT]:
        return loop
    else:
        sites = [x for x in sites if x.calls >= max(y.calls for y in sites) / 2][-1:]
    sizes = [each.samples for each in sites]
    size = round(sizes[0]) if sizes and np.ptp(sizes) <= _SAME_SIZE * sizes[0] else 0
    tokens = sum(each.tokens for each in sites) or None
    return replace(loop, step_samples=np.full(len(loop.step_s), size), tokens_per_step=tokens)


def _with_whole_requests(loop: Loop) -> Loop:
    """In a hand-written decoder each call is a token, and a request is one `no_grad` block."""
    begins = has(loop.step_flags, RowFlag.NEW_BLOCK)
    begins[0] = True
    if not 1 < begins.sum() <= len(begins) / 2:
        return loop
    starts = np.flatnonzero(begins)
    return replace(
        loop,
        step_s=np.add.reduceat(loop.step_s, starts),
        step_start_ns=loop.step_start_ns[starts],
        step_phase_ns=np.add.reduceat(loop.step_phase_ns, starts),
        step_flags=loop.step_flags[starts],
        step_samples=loop.step_samples[starts],
        step_compiled=np.logical_or.reduceat(loop.step_compiled, starts),
    )
