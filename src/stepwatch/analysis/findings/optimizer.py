"""An optimizer that costs far more than the model's size explains."""

from collections.abc import Iterator

from stepwatch.analysis.run.culprit import find_culprit, where_of
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.savings import FAR_BELOW, USUAL
from stepwatch.analysis.schema.parts import Finding
from stepwatch.store.records import OptimizerSettings
from stepwatch.store.rows import BACKWARD, FORWARD, OPTIMIZER
from stepwatch.system.units import count, counted

_TOO_MUCH = 1.5  # times the model, for torch's own. Adam on a CPU often comes to 1
_FUSED_SPEEDUP = 3


def find(ledger: Ledger) -> Iterator[Finding]:
    samples, activity = ledger.samples, ledger.activity
    total_s = ledger.phase_cost_s(OPTIMIZER)
    model_s = float((ledger.left_s + ledger.kernel_s)[[FORWARD, BACKWARD]].sum())
    stepping = samples.in_phases(OPTIMIZER)
    own = stepping & samples.where(
        lambda stack: (
            activity.is_in_helper(stack)
            and not any("/optim/" in x.function.file.replace("\\", "/") for x in stack.below_own)
        )
    )
    own_s, plain_s = ledger.cost_s(own), ledger.cost_s(own & activity.plain)
    is_own = ledger.has_enough(own) and own_s > total_s / 3
    settings = max(ledger.subject.process.optimizers, key=lambda x: x.elements, default=None)
    if is_own:
        saving_s = plain_s + max(0.0, own_s - plain_s - USUAL * model_s * (own_s > 0.8 * total_s))
    elif settings and _has_one_large_tensor(settings):
        saving_s = total_s  # a sparse update touches next to none of it
    else:
        saving_s = total_s - max(USUAL * model_s, 0.1 * total_s)
    if not saving_s >= ledger.floor_s or (settings and settings.name == "LBFGS" and not is_own):
        return
    if not is_own and total_s < _TOO_MUCH * model_s:
        if settings and _could_fuse(settings) and total_s > 2 * ledger.floor_s:
            ledger.notes.append(
                f"{settings.name} takes {ledger.share(total_s):.0%} of the loop, which is usual "
                "for a model of this size. fused=True often makes it faster."
            )
        return

    culprit = find_culprit(samples, own if is_own else stepping)
    evidence = (
        f"{settings.name if settings else 'The optimizer'} takes {ledger.per_step(total_s)}, "
        f"against {ledger.per_step(model_s)} for the forward and backward passes."
    )
    if is_own:
        evidence += f" Your own code takes {own_s / total_s:.0%} of that"
        evidence += f", in {culprit}.{culprit.on_its_calls}" if culprit else "."
        advice = "Update whole tensors, all in one call with torch._foreach_*, and do nothing else."
        gain_s = None
    else:
        if settings:
            evidence += (
                f" It updates {count(settings.elements)} values in "
                f"{counted(settings.tensors, 'tensor')}."
            )
        advice, share = _advice(settings)
        if settings and not settings.on_device and ledger.idle_s[OPTIMIZER] > total_s / 2:
            evidence += " They were on the CPU when it was built, and the GPU idles meanwhile."
            advice = "Keep them on the GPU if they fit, or else pass fused=True."
        gain_s = None if share is None else min(saving_s, total_s * share)
    if saving_s < FAR_BELOW * total_s:
        evidence += (
            f" The phase is {ledger.share(total_s):.0%} of the loop, but the rest of it is what "
            "any optimizer costs."
        )
    ledger.take_phase(OPTIMIZER)
    yield ledger.finding("optimizer", where_of(culprit), saving_s, gain_s, evidence, advice)


def _has_one_large_tensor(settings: OptimizerSettings) -> bool:
    return settings.largest > 0.8 * settings.elements


def _could_fuse(settings: OptimizerSettings) -> bool:
    return "fused" in settings.options and not settings.options["fused"]


def _advice(settings: OptimizerSettings | None) -> tuple[str, float | None]:
    """With the share of the optimizer's time that it would save."""
    if settings and settings.groups > 8 and settings.groups > settings.tensors / 2:
        return f"Merge its {settings.groups:,} parameter groups, and pass fused=True.", None
    if settings and _could_fuse(settings):
        advice = f"Pass fused=True to {settings.name}."
        if _has_one_large_tensor(settings):
            advice = (
                "One tensor is nearly all of them. If it is an embedding, use sparse=True and "
                f"SparseAdam. Otherwise pass fused=True to {settings.name}."
            )
        return advice, 1 - 1 / _FUSED_SPEEDUP
    return "Use batches twice as large, or accumulate two of them for each update.", 0.5
