"""Training that waits for its batches."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.run.calls import Call, in_words, is_public, public_name
from stepwatch.analysis.run.culprit import Culprit, find_culprit, where_of
from stepwatch.analysis.run.handover import handover_s
from stepwatch.analysis.run.ledger import STEP_WORK, Ledger
from stepwatch.analysis.run.loader_model import Pipeline, advise
from stepwatch.analysis.run.loop import Mask
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.savings import FAR_BELOW
from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.stacks import Stack
from stepwatch.store.records import Function
from stepwatch.store.rows import DATA
from stepwatch.store.samples import State, Trait
from stepwatch.system.units import counted, duration

_DATASET_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__")
_USUAL_BATCH_S, _USUAL_SAMPLE_S = 50e-6, 8e-6  # to index and collate tensors in memory
_LOADER_DOMINATES = 0.5  # of the loop, from which even that is a finding
_WORKERS_KEEP_UP = 0.5  # the share of their time at work, below which they are not the cause


class _Source(NamedTuple):
    saving_s: float
    batch_s: float  # what making one takes
    blocked_share: float | None
    culprit: Culprit | None
    part: str
    where_to_look: Culprit | None = None  # when no function of the user's holds the time
    stays: str = "what any loader spends on a batch"  # the wait that is not in the saving
    in_library: str = ""  # the function that holds most, where that is no function of the user's


def find(ledger: Ledger) -> Iterator[Finding]:
    samples, loader = ledger.samples, ledger.subject.loader
    feeding = ledger.activity.feeding & ledger.has_enough(ledger.activity.feeding)
    fetching = samples.in_phases(DATA)
    waited_s = ledger.phase_cost_s(DATA) + ledger.cost_s(feeding)
    uses_loader = ledger.phase_cost_s(DATA) >= ledger.cost_s(feeding)
    workers = loader.workers if loader and uses_loader else 0
    stall_s = _stall_s(ledger)
    sampling = fetching & samples.where(_is_in_a_sampler)
    if ledger.has_enough(sampling) and ledger.cost_s(sampling) > max(waited_s / 3, ledger.floor_s):
        culprit, workers = find_culprit(samples, sampling), 0
        source = _Source(
            ledger.cost_s(sampling),
            0,
            samples.blocked_share(sampling),
            culprit,
            "sampler",
            stays="making the batches",
        )
    elif workers:
        source = _in_workers(ledger, fetching, waited_s, stall_s)
    else:
        source = _in_this_process(ledger, fetching | feeding, waited_s)
    if source.saving_s < ledger.floor_s:
        return

    pipeline = Pipeline(
        loader=loader if uses_loader else None,
        batch_s=source.batch_s,
        batch_cpu_s=source.batch_s * (1 - (source.blocked_share or 0)),
        step_s=_step_s(ledger),
        waiting_s=max(waited_s, source.saving_s) / ledger.steps,
        passes_per_step=_passes_per_step(ledger),
        stall_s=stall_s if uses_loader else 0.0,
        handover_s=handover_s(ledger.subject),
        cores=ledger.subject.cores,
        torch_threads=ledger.subject.torch_threads or 1,
        on_device=ledger.subject.device is not None,
        options=ledger.subject.options,
    )
    name = source.culprit.frame.function.name if source.culprit else None
    advice, gain_s = advise(pipeline, name, source.part)
    evidence = _evidence(ledger, source, waited_s, stall_s, workers)
    evidence += _on_the_rest(ledger, source, waited_s)
    ledger.take(feeding)
    ledger.take_phase(DATA)
    yield ledger.finding(
        "input",
        where_of(source.culprit or source.where_to_look),
        source.saving_s,
        None if gain_s is None else min(gain_s * ledger.steps, source.saving_s),
        evidence,
        advice,
    )


def _in_this_process(ledger: Ledger, mask: Mask, waited_s: float) -> _Source:
    samples, subject = ledger.samples, ledger.subject
    # A device hides a part of the making, but workers would have all of it to do.
    making_s = max(waited_s, subject.samples.seconds(mask)) if subject.device else waited_s
    batch_s = making_s / ledger.steps
    if samples.is_mostly(mask, samples.where(_waits_for_a_thread)):
        others = ledger.subject.other_threads
        working = others.where(lambda stack: stack.own and not _waits_for_a_thread(stack))
        if culprit := find_culprit(others, working):
            return _Source(waited_s, batch_s, others.blocked_share(working), culprit, "thread")

    def inside(stack: Stack) -> Stack | None:
        is_loader = any(frame.is_torch("data/dataloader.py") for frame in stack.below_own)
        return stack.in_fetch or (None if is_loader else stack)

    culprit = find_culprit(samples, mask, inside)
    # What any loader spends on a batch stays, however fast the user's code becomes.
    usual_s = _USUAL_BATCH_S * ledger.steps + _USUAL_SAMPLE_S * ledger.loop.step_samples.sum()
    saving_s = min(waited_s, making_s - min(usual_s, ledger.left_s[DATA]))
    part = _part(samples, mask)
    if ledger.has_enough(mask):
        in_torch_s = ledger.cost_s(mask & samples.where(lambda x: _is_all_torch(inside(x))))
        saving_s = min(saving_s, waited_s - in_torch_s)
        if in_torch_s > max(_LOADER_DOMINATES * ledger.steady_s, waited_s / 2):
            saving_s, culprit, part = 0.9 * waited_s, None, "loader"
    return _Source(
        saving_s=saving_s,
        batch_s=batch_s,
        blocked_share=samples.blocked_share(mask),
        culprit=culprit,
        part=part,
        where_to_look=find_culprit(samples, mask),
        stays="torch's own indexing and collating, which any loader does",
        in_library=_in_library(samples, mask),
    )


def _in_workers(ledger: Ledger, fetching: Mask, waited_s: float, stall_s: float) -> _Source:
    subject, samples = ledger.subject, ledger.samples
    workers, count = subject.workers, subject.loader.workers if subject.loader else 1
    step_s = _step_s(ledger)
    batch_s = workers.batch_s or count * step_s
    loop_line = find_culprit(samples, fetching)
    if batch_s < _WORKERS_KEEP_UP * count * step_s and not stall_s:
        # Most of the wait is the hand-over, and the way round that is to do without workers.
        saving_s = waited_s - batch_s * ledger.steps
        return _Source(saving_s, batch_s, 0.0, None, "hand-over", loop_line, "making the batches")

    receiving_s = ledger.cost_s(fetching & samples.in_state(State.RUNNING))
    # Workers that compute also slow the training thread, where there are too few cores for both.
    cpu_s = (workers.batch_cpu_s or 0.0) * ledger.steps
    crowded = (subject.torch_threads or 1) + count * cpu_s / (batch_s * ledger.steps)
    displaced_s = min(ledger.queued_s, cpu_s) if crowded > (subject.cores or crowded) else 0.0
    displaced_s *= 1 - min(1.0, waited_s / ledger.steady_s)
    ledger.queued_s -= displaced_s
    blocked = workers.samples.blocked_share(workers.fetching)
    # A worker that waits for a core is not blocked, and its batch would take less with one.
    if blocked is not None and workers.batch_cpu_s:
        batch_s = min(batch_s, workers.batch_cpu_s + batch_s * blocked)
        blocked = max(0.0, 1 - workers.batch_cpu_s / batch_s)
    return _Source(
        saving_s=waited_s - receiving_s + displaced_s,
        batch_s=batch_s,
        blocked_share=blocked,
        culprit=find_culprit(workers.samples, workers.fetching, lambda stack: stack.in_fetch),
        part=_part(workers.samples, workers.fetching),
        where_to_look=loop_line,
        stays="taking batches over from the workers",
        in_library=_in_library(workers.samples, workers.fetching),
    )


def _step_s(ledger: Ledger) -> float:
    return float((ledger.left_s + ledger.kernel_s)[STEP_WORK].sum()) / ledger.steps


def _passes_per_step(ledger: Ledger) -> float:
    """Only the first few passes are recorded, so go by their length."""
    times_ns = [each.time_ns for each in ledger.subject.passes[:8]]
    steps = np.diff(np.searchsorted(ledger.loop.step_start_ns, times_ns))
    return 1 / max(1.0, float(np.median(steps))) if len(steps) else 0.0


def _stall_s(ledger: Ledger) -> float:
    """The length of the long waits, if most of the wait is in a few steps. Otherwise 0."""
    data_s = np.sort(ledger.step_s[:, DATA])[::-1]
    longest_s = data_s[: max(1, len(data_s) // 8)]
    if len(data_s) < 8 or longest_s.sum() <= 0.7 * data_s.sum():
        return 0.0
    return float(longest_s @ longest_s / longest_s.sum())


def _is_in_a_sampler(stack: Stack) -> bool:
    asked = (at for at, x in enumerate(stack.frames) if x.function.name == "_next_index")
    return any(frame.is_own for frame in stack.frames[next(asked, len(stack.frames)) :])


def _is_all_torch(stack: Stack | None) -> bool:
    packages = [frame.function.package for frame in (stack.frames if stack else ())]
    return all(each == "torch" or each in sys.stdlib_module_names for each in packages)


def _waits_for_a_thread(stack: Stack) -> bool:
    packages = {frame.function.package for frame in stack.below_own[-1:]}
    return bool(packages & {"threading", "queue", "concurrent"})


def _part(samples: Samples, mask: Mask) -> str:
    def part(stack: Stack) -> str:
        if not stack.in_fetch:
            return "source"
        called = [x.function for x in stack.in_fetch.frames if not x.is_torch("_utils/fetch.py")]
        if not called or called[0].name in _DATASET_METHODS or called[0].traits & Trait.GENERATOR:
            return "dataset"
        return "collate"

    return next(iter(samples.seconds_by(part, mask)), "source")


def _evidence(
    ledger: Ledger, source: _Source, waited_s: float, stall_s: float, workers: int
) -> str:
    waiter = "The GPU" if ledger.subject.device else "Training"
    text = f"{waiter} waits {ledger.per_step(waited_s)} for its batch"
    if source.part == "hand-over":
        return (
            f"{text}, though a worker makes one in {duration(source.batch_s)}. The time goes into "
            "handing batches over."
        )
    if stall_s and ledger.left_s[DATA] > waited_s / 2:
        text += " on average, nearly all of it in a few steps"
    if workers:
        text += (
            f". With {counted(workers, 'worker')}, each takes {duration(source.batch_s)} for one"
        )
    if source.part == "loader":
        return f"{text}, which torch spends on taking samples one by one and stacking them."
    if source.saving_s > 1.2 * waited_s:
        text += ", and they take cores from training"
    place = {
        "dataset": "in the dataset",
        "collate": "in collating",
        "sampler": "in the sampler",
        "thread": "on another thread",
        "source": "in the source of batches",
    }[source.part]
    if source.culprit:
        text += f". {source.culprit.with_its_share}, {place}"
    elif source.part != "source":
        text += f". Most of that is library code, {place}"
    if source.blocked_share is not None:
        text += ", waiting on I/O" if source.blocked_share > 0.5 else ", computing"
    if source.culprit:
        return f"{text}.{source.culprit.on_its_calls}"
    return text + "." + f" The time goes to {source.in_library}." * bool(source.in_library)


def _in_library(samples: Samples, mask: Mask) -> str:
    def leaf(stack: Stack) -> Function | None:
        frames = stack.in_fetch.frames if stack.in_fetch else ()
        return next((x.function for x in reversed(frames) if is_public(x.function)), None)

    total_s = samples.seconds(mask)
    calls = [
        Call(public_name(x), s, x.package, None) for x, s in samples.seconds_by(leaf, mask).items()
    ]
    return in_words(calls, total_s)


def _on_the_rest(ledger: Ledger, source: _Source, waited_s: float) -> str:
    """Why the saving is far below what the table of phases gives for data, if it is."""
    phase_s = float(ledger.subject.paced_s[DATA])
    if source.saving_s >= FAR_BELOW * phase_s:
        return ""
    parts_s = {
        source.stays: waited_s - source.saving_s,
        "paid once, as the loader starts": ledger.once_s[DATA],
        "kernels that the GPU runs for the fetch": ledger.kernel_s[DATA],
    }
    parts_s["put down to another cause"] = phase_s - source.saving_s - sum(parts_s.values())
    largest = sorted(parts_s.items(), key=lambda each: -each[1])
    rest = " and ".join(
        f"{ledger.share(seconds):.0%} is {name}"
        for name, seconds in largest[:2]
        if seconds >= largest[0][1] / 3
    )
    return f" Data is {ledger.share(phase_s):.0%} of the loop, but {rest}."
