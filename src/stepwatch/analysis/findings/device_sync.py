"""A call that waits for the device, and so leaves it nothing to do while the host works."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.findings._advice import Advice, edit, option
from stepwatch.analysis.findings._kind import Cause, Check, Kind, TimeBudget
from stepwatch.analysis.run.culprit import Culprit, find_culprit, where_of
from stepwatch.analysis.run.device.calls import called, reads
from stepwatch.analysis.run.ledger import MIN_SAMPLES, Ledger
from stepwatch.analysis.run.loop import STEP_WORK
from stepwatch.analysis.run.samples import Samples, totals_of
from stepwatch.analysis.schema.parts import Where
from stepwatch.analysis.schema.run import is_on_device
from stepwatch.analysis.stacks import Stack
from stepwatch.analysis.trace.costs import TraceCosts
from stepwatch.store.rows import DATA, FORWARD, GC, HOOKS

_HIDES_NEARLY_ALL = 0.8  # of the idle time. With more left over, the host's work is the cause
_A_GOOD_PART = 0.2  # of the waiting. A forward pass is a third of the kernels
_WAITS_REMOVED = 0.9  # by reading values in every 10th step

_HIDEABLE = [*STEP_WORK, HOOKS, GC]
_TRAINERS = ("accelerate", "transformers", "lightning", "pytorch_lightning", "lightning_fabric")
_HANDS_OVER = ("cpu", "tolist")  # whole tensors, for the host to work on
_READS = ("aten::item", "aten::_local_scalar_dense", "aten::is_nonzero", "aten::equal")
_REMOVABLE = ("synchronize", "empty_cache")
_IN_LIBRARIES = (  # functions that wait, for which there is better advice than for their call
    *_REMOVABLE,
    *("_maybe_opt_step", "_run_epoch", "_inner_training_loop", "get_metrics", "send_to_device"),
)


class SampledWait(NamedTuple):
    """What a run's stack samples say of the longest wait, and of the work that follows it."""

    culprit: Culprit | None
    stack: Stack
    work: Culprit | None  # that leaves the device idle
    could_use_workers: bool  # that work is the making of batches


class SyncEvidence(NamedTuple):
    """The host's waits for the device, and the idle time that follows them."""

    waited_s: float
    idle_s: float
    saving_s: float  # the part of that which a host that had not waited would have hidden
    call: str  # a method, an operator, or one of `_IN_LIBRARIES`. Empty for a test or a mask
    where: Where | None
    is_needed: bool = False  # the work after it uses the values, which only samples can tell
    sampled: SampledWait | None = None


def detect(sync: SyncEvidence, budget: TimeBudget) -> Iterator[Cause]:
    if sync.saving_s < max(budget.floor_s, _HIDES_NEARLY_ALL * sync.idle_s) or sync.is_needed:
        return
    waited, idle = budget.per_step(sync.waited_s), budget.per_step(sync.idle_s)
    share, device = budget.share(sync.saving_s), budget.device_name
    if sampled := sync.sampled:
        name = str(sampled.culprit or "the trainer").replace("the ", "The ", 1)
        meanwhile = f"runs {sampled.work}" if sampled.work else "gets the next step ready"
        evidence = (
            f"{name} waits {waited} for the {device}{_in_call(sampled.stack)}. The {device} then "
            f"has nothing queued, and idles {idle} while the host {meanwhile}."
        )
        advice = [
            *_advice(sync, device, budget.share(sync.saving_s * _WAITS_REMOVED)),
            " Any other wait in the step would take its place, and must go too.",
        ]
        if sampled.could_use_workers:
            advice += [" Or ", edit("make the batches in loader workers.")]
    else:
        evidence = (
            f"The host waits {waited} for the {device}, which then has nothing queued and idles "
            f"{idle}. The costliest wait is in {sync.call}."
        )
        advice = [*_advice(sync, device, None)]
    yield Cause(sync.where, share, evidence, advice)


def _advice(sync: SyncEvidence, device: str, gain: float | None) -> Advice:
    code, setting = partial(edit, saving_share=gain), partial(option, saving_share=gain)
    no_wait = setting("non_blocking", None, True, is_at_cause=True)
    match call := sync.call:
        case "_maybe_opt_step":
            fused = setting("fused", None, True)
            return ["Give the optimizer ", fused, ", with which GradScaler does not wait."]
        case "_run_epoch" | "_inner_training_loop":
            return ["Give TrainingArguments ", setting("logging_nan_inf_filter", True, False), "."]
        case "get_metrics":
            rarer = code("Refresh the progress bar less often")
            return [rarer, ", or log with ", setting("prog_bar", True, False), "."]
        case "send_to_device":
            no_wait = setting("DataLoaderConfiguration.non_blocking", False, True)
            return ["Give accelerate's DataLoaderConfiguration ", no_wait, "."]
        case "to" | "cuda" | "copy_" | "tensor" | "as_tensor":
            there = code(f"Make that tensor on the {device}")
            return [there, ", or copy it from pinned memory with ", no_wait, "."]
        case "aten::to" | "aten::_to_copy" | "aten::copy_":  # which may go either way
            rarer = code("read results less often.")
            return ["Copy with ", no_wait, ", from or into pinned memory, and ", rarer]
        case "nonzero" | "argwhere" | "masked_select" | "unique" | "bincount":
            words = "Use torch.where, or multiply by the mask, so that no shape depends on a value."
            return [code(words)]
        case "":
            there = code(f"Keep that test or mask on the {device} with torch.where")
            return [there, ", or ", code("do it only in every 10th step.", changes_results=True)]
    if call in _REMOVABLE or call.endswith("Synchronize"):
        return [code("Remove that call.")]
    if call in _READS or sync.sampled:  # in a run, most other calls that wait are reads too
        return [code(f"Add such values up on the {device}, and read them every 10th step.")]
    words = f"Avoid results of {call} that the host must read, such as sizes that depend on values."
    return [code(words)]


def _in_call(stack: Stack) -> str:
    if not stack.below_own:
        return f", in {called(stack)}()" * bool(called(stack))
    if any(frame.is_torch("_tensor_str.py") for frame in stack.below_own):
        return ", to print a tensor"
    function = stack.below_own[-1].function
    return f", in {function.package}'s {function.name}()"


def _in_loop(ledger: Ledger, in_a_trainer: bool) -> Iterator[Cause]:
    if not (device := ledger.data.device) or device.waits_are_doubtful:
        return
    waits, samples = device.as_samples(device.waiting.for_results_s), ledger.samples
    waiting = waits.in_phases(*_HIDEABLE) & (waits.weight_s > 0)
    if waiting.sum() < MIN_SAMPLES:
        return
    if waits.is_mostly(waiting, waits.where(_is_a_trainers)) != in_a_trainer:
        return
    waited_s, idle_s = waits.seconds(waiting), float(ledger.idle_s[_HIDEABLE].sum())
    # The wait itself costs nothing. What costs is the work that the host could have done in it,
    # which a rare long pause is not.
    step_s = ledger.step_s[ledger.warmup :, _HIDEABLE].sum(axis=1)
    rare_s = np.maximum(0, step_s - np.median(step_s) - waited_s / ledger.steps).sum()
    stack = next(iter(waits.seconds_by(lambda stack: stack, waiting)))
    at_line = waiting & waits.where(lambda other: other.own[-1:] == stack.own[-1:])
    culprit = find_culprit(waits, at_line, lambda stack: stack.under_trainer)

    working = ledger.activity.host | ledger.activity.feeding | samples.in_phases(DATA, HOOKS)
    work = find_culprit(samples, working, lambda stack: stack.under_trainer)
    is_named = work and work.share * ledger.cost_s(working) > idle_s / 2
    has_workers = ledger.data.loader and ledger.data.loader.workers
    is_input = bool(ledger.idle_s[DATA] > idle_s / 2)
    evidence = SyncEvidence(
        waited_s=waited_s,
        idle_s=idle_s,
        saving_s=min(waited_s, idle_s - float(rare_s)),
        call=_call_in(stack),
        where=where_of(culprit),
        is_needed=_is_needed(ledger, waits, stack),
        sampled=SampledWait(
            culprit, stack, work if is_named else None, is_input and not has_workers
        ),
    )
    for cause in detect(evidence, ledger):
        for phase in _HIDEABLE:
            ledger.left_s[phase] -= ledger.idle_s[phase]
        samples.weight_s[samples.in_phases(*_HIDEABLE)] = 0
        yield cause


def _is_a_trainers(stack: Stack) -> bool:
    return any(
        frame.function.package in _TRAINERS or frame.is_torch("grad_scaler.py")
        for frame in stack.below_own
    )


def _call_in(stack: Stack) -> str:
    """A library that waits in no known call is taken to read a value."""
    names = (frame.function.name for frame in reversed(stack.below_own))
    known = next((each for each in names if each in _IN_LIBRARIES), None)
    return known or called(stack) or "item" * bool(stack.below_own)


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


def _in_trace(costs: TraceCosts) -> Iterator[Cause]:
    host = costs.trace.host
    if not (by_call := sum((each.sync_ns for each in costs.idle), Counter[int]())):
        return
    # Each idle moment is put down to one wait or to none, so all of this is hidden.
    idle_s = costs.on_average_s(each.sync_ns.total() for each in costs.idle)
    calls, caused_ns = np.array(list(by_call.items()), np.int64).T
    callers = host.called_operator(calls)
    names = np.array([host.short_name_of(row) for row in callers.tolist()], object)
    name = next(iter(totals_of(zip(names, caused_ns.tolist(), strict=True))))
    calls, caused_ns = calls[names == name], caused_ns[names == name]
    evidence = SyncEvidence(
        waited_s=costs.on_average_s(each.waited_ns for each in costs.idle),
        idle_s=idle_s,
        saving_s=idle_s,
        call=name,
        where=costs.where_at(host.rows.thread[calls], host.rows.start_ns[calls], caused_ns, idle_s),
    )
    yield from detect(evidence, costs)


KIND = Kind(
    name="device_sync",
    title="Synchronising with the device",
    checks=[
        Check(
            Ledger,
            partial(_in_loop, in_a_trainer=False),
            when="Any call waits for the GPU, and the work that then leaves it idle would fit into "
            "that wait. Not where that work seems to need the values, as a simulator needs an "
            "action",
            saving="The GPU's idle time",
        ),
        Check(
            Ledger,
            partial(_in_loop, in_a_trainer=True),
            when="The call that waits is a trainer's own. It has other waits behind that one, so "
            "the kinds above come first",
            saving="The GPU's idle time",
            after="optimizer",
        ),
        Check(
            TraceCosts,
            _in_trace,
            when="A call waits for the device, which then has nothing queued",
            saving="The idle time after synchronisations. The wait itself costs nothing",
        ),
    ],
    shows_without_windows=is_on_device,
)
