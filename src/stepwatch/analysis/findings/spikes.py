"""A few steps that take far longer than the rest."""

from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.run.culprit import Culprit, find_culprit, where_of
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.run.loop import Floats, Mask, has
from stepwatch.analysis.run.samples import Indices
from stepwatch.analysis.schema.parts import Finding
from stepwatch.store.rows import BACKWARD, FORWARD, OPTIMIZER, OTHER, PHASES, RowFlag
from stepwatch.system.units import counted, duration

_PHASES = [FORWARD, BACKWARD, OPTIMIZER, OTHER]  # the rest have findings of their own
_MIN_STEPS = 20
_RARE = 0.15
_SLOW, _FAR_SLOWER = 1.8, 3.0
_BLOCK_STEPS, _MAX_BLOCKS = 40, 200


def find(ledger: Ledger) -> Iterator[Finding]:
    if ledger.steps < _MIN_STEPS:
        return
    samples, activity = ledger.samples, ledger.activity
    step_s = ledger.step_s[:, _PHASES].sum(axis=1)
    usual_s, spread_s = _usual(step_s, has(ledger.loop.step_flags, RowFlag.UPDATED))
    slow = step_s > np.maximum(_SLOW * usual_s, usual_s + 6 * spread_s)
    excess_s = step_s - usual_s
    if excess_s[slow].sum() < ledger.floor_s:
        return

    in_steps = samples.in_phases(*_PHASES) & (samples.step >= 0)
    in_slow = in_steps & slow[samples.step]
    was_named = False
    for site in list(samples.seconds_by(activity.site, in_slow))[:8]:
        at_site = in_steps & activity.at_site(site)
        at_site &= activity.host if site in activity.spine else True
        if samples.seconds(at_site & in_slow) <= 0.8 * samples.seconds(at_site):
            continue
        own = _steps_like(np.unique(samples.step[at_site & in_slow]), slow, excess_s)
        total_s = min(float(excess_s[own].sum()), 1.25 * ledger.cost_s(at_site))
        was_named |= total_s >= excess_s[slow].sum() / 3
        if own.mean() <= _RARE and total_s >= ledger.floor_s and ledger.has_enough(at_site):
            culprit = find_culprit(samples, at_site)
            ledger.take(at_site)
            yield _finding(ledger, own, step_s, usual_s, total_s, culprit, is_extra_work=True)

    # With the same code in them, only steps that no noise of the machine's explains will do.
    far = step_s > _FAR_SLOWER * usual_s
    in_far = in_steps & far[samples.step]
    total_s = float(excess_s[far].sum()) - ledger.queued_s
    is_unexplained = not len(samples) or ledger.cost_s(in_far) >= 0.7 * total_s
    if ledger.subject.device:  # whose kernels have no samples
        is_unexplained = ledger.left_s[_PHASES].sum() >= 0.7 * total_s
    if far.any() and _has_larger_batches(ledger, far):
        return
    if not was_named and is_unexplained and far.mean() <= _RARE and total_s >= 1.5 * ledger.floor_s:
        is_sampled = not ledger.subject.device or ledger.has_enough(in_far & activity.host)
        culprit = find_culprit(samples, in_far) if is_sampled else None
        extra_s = _extra_s(ledger, far)
        ledger.take_known(in_far, extra_s * total_s / extra_s.sum())
        yield _finding(ledger, far, step_s, usual_s, total_s, culprit, is_extra_work=False)


def _usual(step_s: Floats, updated: Mask) -> tuple[Floats, Floats]:
    """The median and the spread of the steps nearby. Under accumulation, updates stand apart."""
    usual_s, spread_s = step_s.copy(), np.zeros_like(step_s)
    for kind in (np.flatnonzero(updated), np.flatnonzero(~updated)):
        blocks = min(_MAX_BLOCKS, max(1, len(kind) // _BLOCK_STEPS))
        for block in np.array_split(kind, blocks) if len(kind) else ():
            usual_s[block] = median_s = np.median(step_s[block])
            spread_s[block] = np.median(np.abs(step_s[block] - median_s))
    return usual_s, spread_s


def _has_larger_batches(ledger: Ledger, slow: Mask) -> bool:
    """Both passes grow with the batch, which is the model's own computation."""
    extra_s = _extra_s(ledger, slow)
    return bool(min(extra_s[FORWARD], extra_s[BACKWARD]) > 0.15 * extra_s.sum())


def _extra_s(ledger: Ledger, slow: Mask) -> Floats:
    """By phase, in a slow step."""
    usual_s = np.median(ledger.step_s[:: ledger.steps // 10_000 + 1], axis=0)
    extra_s: Floats = np.maximum(1e-12, ledger.step_s[slow].mean(axis=0) - usual_s)
    return extra_s * np.isin(np.arange(len(PHASES)), _PHASES)


def _steps_like(sampled: Indices, slow: Mask, excess_s: Floats) -> Mask:
    """No sample need fall in a slow step. Take those about as slow as the ones that had one."""
    like: Mask = slow & (excess_s >= 0.6 * np.quantile(excess_s[sampled], 0.1))
    return like


def _finding(
    ledger: Ledger,
    slow: Mask,
    step_s: Floats,
    usual_s: Floats,
    total_s: float,
    culprit: Culprit | None,
    *,
    is_extra_work: bool,
) -> Finding:
    numbers = np.flatnonzero(slow)
    listed = ", ".join(f"{ledger.loop.number_of(step)}" for step in numbers[:4])
    listed += ", ..." * (len(numbers) > 4)
    evidence = (
        f"{counted(len(numbers), 'step')} ({listed}) took about "
        f"{duration(float(np.median((step_s - usual_s)[slow])))} longer than usual."
    )
    if culprit and is_extra_work:
        evidence += f" Unlike the others, they run {culprit}.{culprit.on_its_calls}"
        advice = "Do that 5 times less often, or in another process."
        return ledger.finding("spikes", culprit.where, total_s, total_s * 0.8, evidence, advice)
    evidence += f" The extra time is in {PHASES[int(_extra_s(ledger, slow).argmax())]}"
    evidence += f", mostly in {culprit}, which other steps run too." if culprit else "."
    advice = "See what is different in those steps, or put stepwatch.span() around the suspects."
    return ledger.finding("spikes", where_of(culprit), total_s, None, evidence, advice)
