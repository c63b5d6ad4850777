"""A few steps that take far longer than the rest."""

from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.findings._advice import edit, manual
from stepwatch.analysis.findings._kind import Cause, Check, Kind
from stepwatch.analysis.run.culprit import Culprit, find_culprit, where_of
from stepwatch.analysis.run.episodes import follows_its_episodes
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.run.loop import MODEL_WORK, Floats, Mask, has
from stepwatch.analysis.run.samples import Indices
from stepwatch.store.rows import BACKWARD, FORWARD, OTHER, PHASES, RowFlag
from stepwatch.system.units import counted, duration

_PHASES = [*MODEL_WORK, OTHER]  # the rest have findings of their own
_MIN_STEPS = 20  # for a few of them to stand out from the rest
_RARE = 0.15  # of the steps. More are a part of the usual step, and another kind's finding
_SLOW, _FAR_SLOWER = 1.8, 3.0  # times the usual step. A shared core can make one twice as long
_FAR_OUT = 6  # times the steps' median deviation, which is about four standard ones
_BLOCK_STEPS, _MAX_BLOCKS = 40, 200  # the usual step is that of a block, so that it follows drift
_ONLY_THERE = 0.8  # of a function's time in the slow steps, for the others not to run it
_SAMPLING_ERROR = 1.25  # times a function's sampled time, which its true time may come to
_EXPLAINS = 3  # with one part in so many of the slow steps' time named, no nameless finding follows
_STILL_UNEXPLAINED = 0.7  # of their extra time, which no other finding may have taken
_WITH_NO_CAUSE = 1.5  # times the floor, for slow steps that run nothing of their own
_BOTH_PASSES = 0.15  # of the extra time in each, which is what a larger batch does
_ABOUT_AS_SLOW, _LEAST_SAMPLED = 0.6, 0.1  # of the extra time at this quantile of the sampled steps
_MEDIAN_STEPS = 10_000  # more only take time
_LISTED = 4  # steps, which is enough to show their period
_RARER = 5  # times, which saves most of it


def detect(ledger: Ledger) -> Iterator[Cause]:
    if ledger.steps < _MIN_STEPS or follows_its_episodes(ledger.loop):
        return
    samples, activity = ledger.samples, ledger.activity
    step_s = ledger.step_s[:, _PHASES].sum(axis=1)
    usual_s, spread_s = _usual(step_s, has(ledger.loop.step_flags, RowFlag.UPDATED))
    slow = step_s > np.maximum(_SLOW * usual_s, usual_s + _FAR_OUT * spread_s)
    excess_s = step_s - usual_s
    if excess_s[slow].sum() < ledger.floor_s:
        return

    in_steps = samples.in_phases(*_PHASES) & (samples.step >= 0)
    in_slow = in_steps & slow[samples.step]
    was_named = False
    for site in activity.largest_sites(samples, in_slow):
        at_site = in_steps & activity.at_site(site)
        at_site &= activity.host if site in activity.spine else True
        if samples.seconds(at_site & in_slow) <= _ONLY_THERE * samples.seconds(at_site):
            continue
        own = _steps_like(np.unique(samples.step[at_site & in_slow]), slow, excess_s)
        total_s = min(float(excess_s[own].sum()), _SAMPLING_ERROR * ledger.cost_s(at_site))
        was_named |= total_s >= excess_s[slow].sum() / _EXPLAINS
        if own.mean() <= _RARE and total_s >= ledger.floor_s and ledger.has_enough(at_site):
            culprit = find_culprit(samples, at_site)
            ledger.take(at_site)
            yield _cause(ledger, own, step_s, usual_s, total_s, culprit, is_extra_work=True)

    # With the same code in them, only steps that no noise of the machine's explains will do.
    far = step_s > _FAR_SLOWER * usual_s
    in_far = in_steps & far[samples.step]
    total_s = float(excess_s[far].sum()) - ledger.queued_s
    is_unexplained = not len(samples) or ledger.cost_s(in_far) >= _STILL_UNEXPLAINED * total_s
    if ledger.data.device:  # whose kernels have no samples
        is_unexplained = ledger.left_s[_PHASES].sum() >= _STILL_UNEXPLAINED * total_s
    if far.any() and _has_larger_batches(ledger, far):
        return
    if (
        not was_named
        and is_unexplained
        and far.mean() <= _RARE
        and total_s >= _WITH_NO_CAUSE * ledger.floor_s
    ):
        is_sampled = not ledger.data.device or ledger.has_enough(in_far & activity.host)
        culprit = find_culprit(samples, in_far) if is_sampled else None
        extra_s = _extra_s(ledger, far)
        ledger.take_known(in_far, extra_s * total_s / extra_s.sum())
        yield _cause(ledger, far, step_s, usual_s, total_s, culprit, is_extra_work=False)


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
    return bool(min(extra_s[FORWARD], extra_s[BACKWARD]) > _BOTH_PASSES * extra_s.sum())


def _extra_s(ledger: Ledger, slow: Mask) -> Floats:
    """By phase, in a slow step."""
    usual_s = np.median(ledger.step_s[:: ledger.steps // _MEDIAN_STEPS + 1], axis=0)
    extra_s: Floats = np.maximum(1e-12, ledger.step_s[slow].mean(axis=0) - usual_s)
    return extra_s * np.isin(np.arange(len(PHASES)), _PHASES)


def _steps_like(sampled: Indices, slow: Mask, excess_s: Floats) -> Mask:
    """No sample need fall in a slow step. Take those about as slow as the ones that had one."""
    like: Mask = slow & (
        excess_s >= _ABOUT_AS_SLOW * np.quantile(excess_s[sampled], _LEAST_SAMPLED)
    )
    return like


def _cause(
    ledger: Ledger,
    slow: Mask,
    step_s: Floats,
    usual_s: Floats,
    total_s: float,
    culprit: Culprit | None,
    *,
    is_extra_work: bool,
) -> Cause:
    numbers = np.flatnonzero(slow)
    listed = ", ".join(f"{ledger.loop.number_of(step)}" for step in numbers[:_LISTED])
    listed += ", ..." * (len(numbers) > _LISTED)
    evidence = (
        f"{counted(len(numbers), 'step')} ({listed}) took about "
        f"{duration(float(np.median((step_s - usual_s)[slow])))} longer than usual."
    )
    if culprit and is_extra_work:
        evidence += f" Unlike the others, they run {culprit}.{culprit.on_its_calls}"
        words = f"Do that {_RARER} times less often, or in another process."
        gain = ledger.share(total_s * (1 - 1 / _RARER))
        advice = edit(words, changes_results=True, saving_share=gain)  # it may be part of training
        return Cause(culprit.where, ledger.share(total_s), evidence, [advice])
    evidence += f" The extra time is in {PHASES[int(_extra_s(ledger, slow).argmax())]}"
    evidence += f", mostly in {culprit}, which other steps run too." if culprit else "."
    advice = manual(
        "See what is different in those steps, or put stepwatch.span() around the suspects."
    )
    return Cause(where_of(culprit), ledger.share(total_s), evidence, [advice])


KIND = Kind(
    name="spikes",
    title="A few slow steps",
    checks=[
        Check(
            Ledger,
            detect,
            when=f"At most {_RARE:.0%} of the steps are slow, and run a function that the others "
            "don't; or are three times slower with the same code, and not from a larger batch",
            saving="Their extra time",
        )
    ],
    is_per_function=True,
    phases=_PHASES,
)
