"""The verdict on a loop with no finding. It claims only what was seen, and names the rest."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.run.culprit import find_culprit
from stepwatch.analysis.run.device.times import DeviceTimes
from stepwatch.analysis.run.functions import MIN_RANKED_SAMPLES
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.run.loop import BETWEEN_PASSES, MODEL_WORK, Mask
from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.analysis.run.samples import share_bounds
from stepwatch.analysis.run.span_places import PlacedSpan
from stepwatch.analysis.savings import WORTH_A_FINDING
from stepwatch.store.rows import (
    BACKWARD,
    DATA,
    ENVIRONMENT,
    FORWARD,
    HOOKS,
    OPTIMIZER,
    OTHER,
    PHASES,
    ROLLOUT,
)
from stepwatch.system.units import duration, listed

MIN_SAMPLES = 40  # to say anything of what a phase holds

_DIVIDED = [*MODEL_WORK, OTHER]  # by samples. Any other phase is one thing
_BOUND = 0.5  # of the loop, from which the model is what the run is bound by
_NEARLY_ALL = 1 - 2 * WORTH_A_FINDING  # of the loop, which leaves no room for two findings
_OFTEN_QUEUED = 0.25  # of the loop spent waiting for a core, from which shares say little
_NO_WARMUP = 0.97  # of the loop. With that much steady, the warm-up needs no mention
_WORTH_NAMING, _MAX_PARTS = 0.03, 3  # of the loop, and parts: what one sentence can usefully hold
_NOTHING_ELSE = f"Nothing else is worth {WORTH_A_FINDING:.0%} of it."
_PHASE_NAMES = {
    DATA: "waiting for data",
    HOOKS: "the trainer's hooks",
    OTHER: "code between the steps",
    ROLLOUT: "acting or generating",
    ENVIRONMENT: "the environment",
}


class _Part(NamedTuple):
    """A part of the loop, other than the model's computation."""

    name: str
    share: float
    most: float  # that it may be, with so few samples


def all_is_well(ledgers: list[Ledger]) -> str:
    ledger = max(ledgers, key=lambda each: each.steady_s)
    if len({each.data.process.info.rank for each in ledgers}) > 1:
        return "Nothing to change was found on any rank."
    if device := ledger.data.device:
        return _on_a_device(device, ledger)
    if ledger.queued_s > _OFTEN_QUEUED * ledger.steady_s:
        return "Nothing to change was found in the script, but it often had to wait for a core."
    if len(ledger.samples) < MIN_SAMPLES:
        return _from_phases(ledger)
    return _from_samples(ledger)


def without_steps(loops: list[LoopData]) -> str:
    """No cause can be named then, but where the time went can."""
    text = "No step was found, so no cause is named."
    if not (data := max(loops, key=lambda each: each.loop.wall_s, default=None)):
        return text
    text += f" The script ran for {duration(data.loop.wall_s)} after its imports."
    samples = data.samples
    if len(samples) >= MIN_RANKED_SAMPLES and (
        culprit := find_culprit(samples, np.ones(len(samples), bool))
    ):
        text += f" {culprit.with_its_share}.{culprit.on_its_calls}"
    return text


def _model_work(ledger: Ledger) -> list[int]:
    """Where nothing is learned, generating is the model's own work too."""
    return MODEL_WORK if ledger.loop.trains else [*MODEL_WORK, ROLLOUT]


def _from_phases(ledger: Ledger) -> str:
    share = ledger.left_s[_model_work(ledger)].sum() / ledger.steady_s
    text = (
        f"No phase stands out: forward, backward and optimizer are {share:.0%} of the loop. "
        "There are too few stack samples to say whether all of that is the model's own work."
    )
    if spans := [f"{x.name!r} ({ledger.share(x.total_s):.0%})" for x in ledger.spans_in_forward]:
        text += (
            f" Before the backward pass, the largest span{'s are' if spans[1:] else ' is'} "
            f"{listed(spans[:_MAX_PARTS])}. Start with any that is not the model's."
        )
    large = [x for x in _whole_phases(ledger, _model_work(ledger)) if x.share >= WORTH_A_FINDING]
    return f"{text} {_on_the_rest(large)}" if large else text


def _from_samples(ledger: Ledger) -> str:
    samples = ledger.samples
    count = int((samples.weight_s > 0).sum())
    share = _models_s(ledger) / ledger.steady_s
    text = f"The run is bound by the model's own computation, which is {share:.0%} of the loop."
    if share_bounds(share, count)[0] < _BOUND:
        text = f"No one cause stands out. The model's own computation is {share:.0%} of the loop."
    parts = sorted(_rest(ledger, count), key=lambda each: -each.share)
    is_small = all(each.most < WORTH_A_FINDING for each in parts)
    if is_small and share >= _NEARLY_ALL:
        return f"{text} {_NOTHING_ELSE}"
    return f"{text} {_on_the_rest(parts)}"


def _models_s(ledger: Ledger) -> float:
    """Exact times correct the samples: of a backward pass that has none, and of a span."""
    samples = ledger.samples
    unsampled = [x for x in (BACKWARD, OPTIMIZER) if not samples.seconds(samples.in_phases(x))]
    seen_s = samples.seconds(ledger.activity.model) + float(ledger.left_s[unsampled].sum())
    seen_s += 0 if ledger.loop.trains else float(ledger.left_s[ROLLOUT])
    for span in _spans_beside_the_model(ledger):
        seen_s -= max(
            0.0, span.total_s - samples.seconds(span.holds(samples) & ~ledger.activity.model)
        )
    return max(0.0, seen_s)


def _spans_beside_the_model(ledger: Ledger) -> list[PlacedSpan]:
    samples, model = ledger.samples, ledger.activity.model
    return [x for x in ledger.spans_in_forward if not samples.is_mostly(x.holds(samples), model)]


def _rest(ledger: Ledger, count: int) -> Iterator[_Part]:
    samples, activity = ledger.samples, ledger.activity
    rest = samples.in_phases(*_DIVIDED) & ~activity.model

    def part(name: str, mask: Mask) -> _Part:
        share = samples.seconds(mask) / ledger.steady_s
        # No part is larger than its phases, whose times are exact.
        phases_s = ledger.left_s[np.unique(samples.phase[mask])].sum()
        return _Part(name, share, min(share_bounds(share, count)[1], phases_s / ledger.steady_s))

    sampled = [x for x in (FORWARD, OTHER) if samples.seconds(samples.in_phases(x))]
    yield from _whole_phases(ledger, [*set(_model_work(ledger)) - {FORWARD}, *sampled])
    trainers = rest & samples.where(lambda stack: stack.is_trainers_own)
    yield part("the trainer's own work on each batch, which larger ones shrink", trainers)
    rest &= ~trainers
    for span in _spans_beside_the_model(ledger):
        share = span.total_s / ledger.steady_s
        yield _Part(f"the span {span.name!r}", share, share)
        rest &= ~span.holds(samples)
    for site in activity.largest_sites(samples, rest):
        at_site = rest & activity.at_site(site)
        name = _described(ledger, at_site) if samples.seconds(at_site) else ""
        yield part(name, at_site)
        rest &= ~at_site
    yield part("other code", rest & samples.where(lambda stack: not stack.own))


def _described(ledger: Ledger, mask: Mask) -> str:
    samples = ledger.samples
    culprit = find_culprit(samples, mask)
    name = culprit.function_in_its_file if culprit else "other code"
    if culprit and culprit.main_call:
        name += f", mostly {culprit.main_call.name}"
    is_tensors = samples.is_mostly(mask, ledger.activity.tensor_work)
    return f"tensor operations outside any module in {name}" if is_tensors else name


def _whole_phases(ledger: Ledger, but: list[int]) -> Iterator[_Part]:
    for phase in np.argsort(-ledger.left_s).tolist():
        if phase not in but:
            share = float(ledger.left_s[phase]) / ledger.steady_s
            yield _Part(_PHASE_NAMES.get(phase, f"the phase {PHASES[phase]!r}"), share, share)


def _on_the_rest(parts: list[_Part]) -> str:
    named = [x for x in parts if x.share >= _WORTH_NAMING or x.most >= WORTH_A_FINDING]
    if not (named := [x for x in named if round(x.share, 2)][:_MAX_PARTS]):
        return "The rest is in many small parts."
    return "Beside it, " + "; ".join(f"{x.share:.0%} is {x.name}" for x in named) + "."


def _on_a_device(device: DeviceTimes, ledger: Ledger) -> str:
    """It claims only what the driver's readings or the device's backlog bear out."""
    if not device.is_measured:
        queued = f"The GPU is known to have had work queued {device.queued_share:.0%} of the time"
        if device.queued_share < _NEARLY_ALL:
            return f"No cause was found. {queued}, and what it did in the rest is not known."
        return f"Nothing to change was found. {queued}, be it kernels or copies."
    share = device.kernel_s[_model_work(ledger)].sum() / ledger.steady_s
    text = f"The run is bound by the model's own computation, which is {share:.0%} of the loop"
    text += " after its warm-up." if ledger.steady_s < _NO_WARMUP * ledger.loop.wall_s else "."
    if share < _BOUND:
        text = f"No one cause stands out. The model's kernels are {share:.0%} of the loop."
    beside = device.kernel_s[BETWEEN_PASSES].sum() / ledger.steady_s
    if beside >= WORTH_A_FINDING:
        return f"{text} Kernels between the passes, as for clipping or metrics, are {beside:.0%}."
    idle = float(ledger.idle_s[_model_work(ledger)].sum()) / ledger.steady_s
    parts = [
        _Part("the GPU's idle time in the passes", idle, idle),
        *_whole_phases(ledger, _model_work(ledger)),
    ]
    parts.sort(key=lambda each: -each.share)
    if parts[0].share < WORTH_A_FINDING and share >= _BOUND:
        return f"{text} {_NOTHING_ELSE}"
    return f"{text} {_on_the_rest(parts)}"
