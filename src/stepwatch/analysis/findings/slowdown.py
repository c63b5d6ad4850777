"""Steps that get slower as the run goes on."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from stepwatch.analysis.run.culprit import Culprit, find_culprit, where_of
from stepwatch.analysis.run.ledger import STEP_WORK, Ledger
from stepwatch.analysis.run.loop import Floats, Mask
from stepwatch.analysis.schema.parts import Finding
from stepwatch.store.rows import BACKWARD, DATA, FORWARD, PHASES
from stepwatch.system.units import duration

_MAX_BLOCKS, _MIN_BLOCKS, _MIN_BLOCK_STEPS = 24, 8, 5
_STANDS_OUT = 1.5  # a phase's growth against that of the model's own work
_BEYOND_DRIFT = 2.0  # a shared machine's speed drifts by less


def find(ledger: Ledger) -> Iterator[Finding]:
    steps = ledger.steps - ledger.warmup
    blocks = min(_MAX_BLOCKS, steps // _MIN_BLOCK_STEPS)
    if blocks < _MIN_BLOCKS:
        return
    edges = ledger.warmup + np.arange(blocks + 1) * steps // blocks
    block_s = np.array([_typical(ledger.step_s[a:b]) for a, b in pairwise(edges)])
    growth_s = _growth(block_s)
    by_phase_s = np.diff(edges) @ growth_s
    total_s = float(by_phase_s.sum())
    late_s = growth_s.sum(axis=1)[-(blocks // 4) :]
    phase = int(by_phase_s.argmax())
    # A device's passes don't slow down with the host, and so can't show the machine's drift.
    may_be_drift = ledger.subject.device and phase != BACKWARD
    least = _BEYOND_DRIFT - 1 if may_be_drift else 0.3
    if total_s < ledger.floor_s or late_s.min() < least * block_s[0].sum():
        return

    culprit, growing = _what_grew(ledger, np.flatnonzero(by_phase_s > 0).tolist())
    ledger.take_known(growing, by_phase_s)
    still_small = np.flatnonzero(growth_s.sum(axis=1) < 0.15 * late_s.mean())
    since = edges[min(blocks - 1, still_small[-1] + 1)] if len(still_small) else edges[0]
    evidence = (
        f"Steps went from {duration(block_s[0].sum())} to {duration(block_s[-1].sum())}, and "
        f"have been slower since about step {ledger.loop.number_of(since):,}. "
        f"The phase that grew is {PHASES[phase]!r}"
    )
    evidence += f", in {culprit}.{culprit.on_its_calls}" if culprit else "."
    advice = "Look for a list, file or cache that each step adds to and then goes through whole."
    if phase == BACKWARD:
        advice = "Look for a tensor that is carried from step to step without detach()."
    elif min(by_phase_s[FORWARD], by_phase_s[BACKWARD]) > 0.2 * by_phase_s.sum():
        advice = "Check whether the batches grow, or the machine has become hot or busy."
    yield ledger.finding("slowdown", where_of(culprit), total_s, None, evidence, advice)


def _typical(step_s: Floats) -> Floats:
    """Medians, but for data, whose wait comes in every few steps when there are workers."""
    step_s = step_s[:: len(step_s) // 2000 + 1]
    typical_s = np.zeros(len(PHASES))
    typical_s[STEP_WORK] = np.median(step_s[:, STEP_WORK], axis=0)
    typical_s[DATA] = np.minimum(step_s[:, DATA], np.quantile(step_s[:, DATA], 0.85)).mean()
    return typical_s


def _growth(block_s: Floats) -> Floats:
    """Each phase's time in each block above its first, less what the machine's drift explains."""
    first_s = np.maximum(np.minimum(block_s[0], block_s[1]), 1e-9)
    ratios = block_s / first_s
    model = [phase for phase in (FORWARD, BACKWARD) if first_s[phase] > 1e-6] or [FORWARD]
    drift = np.maximum(1, ratios[:, model].min(axis=1, keepdims=True))
    late = slice(-(len(block_s) // 4), None)
    if np.median(drift[late]) >= _BEYOND_DRIFT:
        drift = np.ones_like(drift)
    # Not against the very first steps, which find their batches fetched ahead.
    relative = ratios / drift
    early = np.maximum(1, np.median(relative[: len(block_s) // 5 + 1], axis=0))
    needed = np.where(np.arange(len(PHASES)) == DATA, _BEYOND_DRIFT, _STANDS_OUT)
    grew = np.median(relative[late], axis=0) >= needed * early
    growth_s: Floats = np.maximum(0, block_s - first_s * drift) * grew
    return growth_s


def _what_grew(ledger: Ledger, phases: list[int]) -> tuple[Culprit | None, Mask]:
    samples, site = ledger.samples, ledger.activity.site
    in_phases = samples.in_phases(*phases) & (samples.step >= 0)
    late = in_phases & (samples.step >= ledger.steps * 2 // 3)
    early_s = samples.seconds_by(site, in_phases & (samples.step < ledger.steps // 3))
    late_s = samples.seconds_by(site, late)
    if not ledger.has_enough(late) or not late_s:
        return None, in_phases
    grown = max(late_s, key=lambda each: late_s[each] - early_s.get(each, 0.0))
    at_site = in_phases & ledger.activity.at_site(grown)
    plain = at_site & (ledger.activity.host | ledger.activity.feeding)
    at_site = plain if samples.is_mostly(at_site, plain) else at_site
    return find_culprit(samples, at_site & late), at_site
