"""What the watched calls of the model add to a loop: its sizes, its acting and its requests."""

from dataclasses import replace

import numpy as np

from stepwatch.analysis.run.loop import COLLECTING, Acting, Loop, has
from stepwatch.store.records import CallSite, ModelCalls
from stepwatch.store.rows import ROLLOUT, RowFlag

_MOST_PASSES_A_STEP = 4  # so a place with fewer calls than that allows runs only in some steps
_SAME_SIZE = 0.02  # by which two places' mean batches may differ


def with_acting(loop: Loop, sites: list[CallSite], calls: list[ModelCalls]) -> Loop:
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


def with_sizes(loop: Loop, acting: list[CallSite], calls: list[ModelCalls]) -> Loop:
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


def with_whole_requests(loop: Loop) -> Loop:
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
