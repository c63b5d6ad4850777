"""A call that waits for the device, and so leaves it nothing to do while the host works."""

from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.run.culprit import find_culprit, where_of
from stepwatch.analysis.run.device.calls import called, reads
from stepwatch.analysis.run.ledger import MIN_SAMPLES, STEP_WORK, Ledger
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.stacks import Stack
from stepwatch.store.rows import DATA, FORWARD, GC, HOOKS

_HIDEABLE = [*STEP_WORK, HOOKS, GC]
_HIDES_NEARLY_ALL = 0.8
_A_GOOD_PART = 0.2  # of the waiting. A forward pass is a third of the kernels
_TRAINERS = ("accelerate", "transformers", "lightning", "pytorch_lightning", "lightning_fabric")
_HANDS_OVER = ("cpu", "tolist")  # whole tensors, for the host to work on

_READ_LESS = "Add such values up on the GPU, and read them every 10th step."
_COPY_AHEAD = "Make that tensor on the GPU, or copy it from pinned memory with non_blocking=True."
_KEEP_SHAPES = "Use torch.where, or multiply by the mask, so that no shape depends on a value."
_REMOVE = "Remove that call."
_BY_CALL = {
    **dict.fromkeys(("to", "cuda", "copy_", "tensor", "as_tensor"), _COPY_AHEAD),
    **dict.fromkeys(("nonzero", "argwhere", "masked_select", "unique", "bincount"), _KEEP_SHAPES),
    **dict.fromkeys(("synchronize", "empty_cache"), _REMOVE),
    "": "Keep that test or mask on the GPU with torch.where, or do it only in every 10th step.",
}
_BY_FUNCTION = {
    **dict.fromkeys(("synchronize", "empty_cache"), _REMOVE),
    "_maybe_opt_step": "Give the optimizer fused=True, with which GradScaler does not wait.",
    "_run_epoch": "Give TrainingArguments logging_nan_inf_filter=False.",
    "_inner_training_loop": "Give TrainingArguments logging_nan_inf_filter=False.",
    "get_metrics": "Refresh the progress bar less often, or log with prog_bar=False.",
    "send_to_device": "Give accelerate's DataLoaderConfiguration non_blocking=True.",
}


def find(ledger: Ledger) -> Iterator[Finding]:
    return _find(ledger, in_libraries=False)


def find_in_libraries(ledger: Ledger) -> Iterator[Finding]:
    """A trainer has other waits behind this one, so the work that it exposes is named first."""
    return _find(ledger, in_libraries=True)


def _find(ledger: Ledger, in_libraries: bool) -> Iterator[Finding]:
    if not (device := ledger.subject.device) or device.waits_are_doubtful:
        return
    waits, samples = device.as_samples(device.waiting.for_results_s), ledger.samples
    waiting = waits.in_phases(*_HIDEABLE) & (waits.weight_s > 0)
    waited_s, idle_s = waits.seconds(waiting), float(ledger.idle_s[_HIDEABLE].sum())
    # The wait itself costs nothing. What costs is the work that the host could have done in it,
    # which a rare long pause is not.
    step_s = ledger.step_s[ledger.warmup :, _HIDEABLE].sum(axis=1)
    rare_s = np.maximum(0, step_s - np.median(step_s) - waited_s / ledger.steps).sum()
    total_s = min(waited_s, idle_s - float(rare_s))
    if total_s < max(ledger.floor_s, _HIDES_NEARLY_ALL * idle_s) or waiting.sum() < MIN_SAMPLES:
        return
    if waits.is_mostly(waiting, waits.where(_is_a_librarys)) != in_libraries:
        return
    stack = next(iter(waits.seconds_by(lambda stack: stack, waiting)))
    at_line = waiting & waits.where(lambda other: other.own[-1:] == stack.own[-1:])
    if _is_needed(ledger, waits, stack):
        return
    culprit = find_culprit(waits, at_line, lambda stack: stack.under_trainer)

    idling = samples.in_phases(*_HIDEABLE)
    is_input = bool(ledger.idle_s[DATA] > idle_s / 2)
    working = ledger.activity.host | ledger.activity.feeding | samples.in_phases(DATA, HOOKS)
    work = find_culprit(samples, working, lambda stack: stack.under_trainer)
    is_named = work and work.share * ledger.cost_s(working) > idle_s / 2
    for phase in _HIDEABLE:
        ledger.left_s[phase] -= ledger.idle_s[phase]
    samples.weight_s[idling] = 0

    name = str(culprit or "the trainer").replace("the ", "The ", 1)
    meanwhile = f"runs {work}" if is_named else "gets the next step ready"
    advice = f"{_advice(stack)} Any other wait in the step would take its place, and must go too."
    if is_input and not _has_workers(ledger):
        advice += " Or make the batches in loader workers."
    yield ledger.finding(
        "device_sync",
        where_of(culprit),
        total_s,
        total_s * 0.9,
        f"{name} waits {ledger.per_step(waited_s)} for the GPU{_in_call(stack)}. The GPU then has "
        f"nothing queued, and idles {ledger.per_step(idle_s)} while the host {meanwhile}.",
        advice,
    )


def _has_workers(ledger: Ledger) -> bool:
    return bool(ledger.subject.loader and ledger.subject.loader.workers)


def _is_a_librarys(stack: Stack) -> bool:
    return any(
        frame.function.package in _TRAINERS or frame.is_torch("grad_scaler.py")
        for frame in stack.below_own
    )


def _is_needed(ledger: Ledger, waits: Samples, longest: Stack) -> bool:
    """Whether the work that leaves the device idle seems to use the values that were waited for.

    That is so in a helper that fetches whole tensors, and before the backward pass, as when a
    simulator is given an action, or an inference loop's results are written out.
    """
    activity, samples = ledger.activity, ledger.samples
    idling, site = samples.in_phases(*_HIDEABLE), activity.site(longest)
    if site and called(longest) in _HANDS_OVER and activity.is_in_helper(longest):
        return samples.is_mostly(idling, activity.at_site(site) & activity.host)
    mid_step = samples.in_phases(FORWARD) & ~activity.between_steps
    reading = mid_step & waits.where(lambda stack: reads(stack) or called(stack) in _HANDS_OVER)
    is_read = waits.seconds(reading) > _A_GOOD_PART * waits.weight_s.sum()
    return is_read and samples.is_mostly(idling, mid_step & activity.host)


def _in_call(stack: Stack) -> str:
    if not stack.below_own:
        return f", in {called(stack)}()" * bool(called(stack))
    if any(frame.is_torch("_tensor_str.py") for frame in stack.below_own):
        return ", to print a tensor"
    function = stack.below_own[-1].function
    return f", in {function.package}'s {function.name}()"


def _advice(stack: Stack) -> str:
    for frame in reversed(stack.below_own):
        if frame.function.name in _BY_FUNCTION:
            return _BY_FUNCTION[frame.function.name]
    if stack.below_own and not called(stack):
        return _READ_LESS
    return _BY_CALL.get(called(stack), _READ_LESS)
