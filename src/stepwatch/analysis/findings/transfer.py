"""Copies between the host and the device, during which no kernel runs."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from stepwatch.analysis.findings._advice import Advice, edit, option
from stepwatch.analysis.findings._kind import Cause, Check, Kind, TimeBudget
from stepwatch.analysis.run.culprit import Culprit, find_culprit, where_of
from stepwatch.analysis.run.device.calls import called
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.run.loop import MODEL_WORK
from stepwatch.analysis.run.trainer_options import TrainerOptions
from stepwatch.analysis.schema.parts import Where
from stepwatch.analysis.schema.trace import Copy
from stepwatch.analysis.trace.costs import TraceCosts
from stepwatch.analysis.trace.tree import sum_by
from stepwatch.store.rows import DATA, FORWARD, HOOKS, OTHER
from stepwatch.system.units import size
from stepwatch.traces.columns import EventKind

_SMALL_BYTES = 65_536  # below which a copy's cost is the call, and not the bytes
_CROSSING = r".*(HtoD|DtoH|HostToDevice|DeviceToHost)"


class TransferEvidence(NamedTuple):
    """Time in copies with no kernel beside them."""

    total_s: float
    way: Literal["to", "from", "to or from"]  # the device
    where: Where | None
    is_pinned: bool | None  # the batches' memory
    is_inferred: bool = False  # from queued work that is no kernel, since no call waits for it
    culprit: Culprit | None = None  # from a run's stack samples
    main_copy: Copy | None = None  # which only a trace records
    options: TrainerOptions = TrainerOptions()


def detect(copies: TransferEvidence, budget: TimeBudget) -> Iterator[Cause]:
    if copies.total_s < budget.floor_s:
        return
    cost, device = budget.per_step(copies.total_s), budget.device_name
    if copies.is_inferred:
        evidence = (
            f"For {cost} the {device} has work queued but runs no kernel, as when a non_blocking "
            "copy is ahead of them on its stream."
        )
    elif copy := copies.main_copy:
        evidence = (
            f"Copies between host and {device} take {cost} in which no kernel runs, mostly "
            f"{copy.name}"
        )
        if copy.size_bytes and copy.bytes_per_s:
            evidence += f": {size(copy.size_bytes / copy.calls)} each"
            evidence += f", at {size(copy.bytes_per_s)}/s"
        evidence += "."
    else:
        place = f", in {copies.culprit}" * bool(copies.culprit)
        evidence = f"Copying {copies.way} the {device} takes {cost}{place}."
        evidence += " No kernel runs meanwhile."
    yield Cause(copies.where, budget.share(copies.total_s), evidence, _advice(copies, device))


def _advice(copies: TransferEvidence, device: str) -> Advice:
    copy, names = copies.main_copy, copies.options
    fewer_bytes = edit(
        f"Send fewer bytes: keep on the {device} what does not change, and convert types there."
    )
    if copies.is_inferred:
        return [fewer_bytes, " ", edit("If they are on the model's stream, use a second one.")]
    if copy and copy.size_bytes and copy.size_bytes / copy.calls < _SMALL_BYTES:
        return [edit(f"Join small tensors before copying them, or keep them on the {device}.")]
    if copies.way == "from":
        return [edit(f"Reduce the results on the {device} first, or copy them in fewer steps.")]
    if copies.way == "to or from":
        return [edit(f"Keep those tensors on the {device}, or copy them in fewer steps.")]
    pin = option(f"{names.loader_prefix}pin_memory", False, True)
    no_wait = option("non_blocking", None, True, is_at_cause=True)
    if not copy:
        advice: Advice = [fewer_bytes, " Copy the rest from pinned memory with ", no_wait, "."]
        if copies.is_pinned is False:
            return [*advice, f" For a batch, give {names.loader} ", pin, "."]
        return advice
    if copies.is_pinned:
        smaller = edit("send it in a smaller dtype.", changes_results=True)
        return [edit("Copy the next batch on a second stream"), ", or ", smaller]
    as_bytes = edit(f"Send images as uint8, and convert them on the {device}.")
    return [f"Give {names.loader} ", pin, " and copy with ", no_wait, ". ", as_bytes]


def _in_loop(ledger: Ledger) -> Iterator[Cause]:
    samples, device, loader = ledger.samples, ledger.data.device, ledger.data.loader
    if not device:
        return
    copying = device.calls.copies[: len(samples)]
    copying = copying & samples.in_phases(DATA, *MODEL_WORK, HOOKS, OTHER)
    culprit = find_culprit(samples, copying, lambda stack: stack.under_trainer)
    is_back = samples.is_mostly(copying, samples.where(lambda stack: called(stack) == "cpu"))
    is_batch = samples.is_mostly(copying, samples.in_phases(DATA, FORWARD))
    copy_s = np.bincount(
        samples.phase[copying], device.idle_s[: len(samples)][copying], len(ledger.left_s)
    )
    blocking_s, queued_s = float(copy_s.sum()), float(device.unseen_copy_s.sum())
    evidence = TransferEvidence(
        total_s=blocking_s * ledger.has_enough(copying) + queued_s,
        way="from" if is_back else "to" if is_batch else "to or from",
        where=None if queued_s > blocking_s else where_of(culprit),
        is_pinned=loader.pin_memory if loader else None,
        is_inferred=queued_s > blocking_s,
        culprit=culprit,
        options=ledger.data.options,
    )

    # Even a small part is taken, or it would pass for slow input or slow Python.
    fetching_s = max(ledger.left_s[DATA], 1e-12)
    ledger.take(copying)
    ledger.left_s = np.maximum(0, ledger.left_s - device.unseen_copy_s)
    ledger.step_s[:, DATA] *= ledger.left_s[DATA] / fetching_s
    yield from detect(evidence, ledger)


def _in_trace(costs: TraceCosts) -> Iterator[Cause]:
    trace, host, work = costs.trace, costs.trace.host, costs.trace.work
    crosses = host.labelled(_CROSSING, EventKind.COPY)[work.rows.label]
    if not crosses.any():
        return
    exposed_s = costs.on_average_s(
        ((work.during(mask & crosses) - work.during(mask & work.is_kernel)) & trace.window).ns
        for mask in trace.devices.values()
    )
    duration_ns = work.end - work.start
    label = sum_by(work.rows.label[crosses], duration_ns[crosses], len(host.labels)).argmax()
    name = host.labels[label].name
    rows = np.flatnonzero((work.rows.label == label) & (work.launch >= 0))
    threads = host.rows.thread[work.launch[rows]]
    evidence = TransferEvidence(
        total_s=exposed_s,
        way="from" if "DtoH" in name or "DeviceToHost" in name else "to",
        where=costs.where_at(threads, work.asked_ns[rows], duration_ns[rows], exposed_s),
        is_pinned="Pinned" in name,
        main_copy=next((each for each in costs.summary.copies if each.name == name), None),
    )
    yield from detect(evidence, costs)


KIND = Kind(
    name="transfer",
    title="Copies to and from the device",
    checks=[
        Check(
            Ledger,
            _in_loop,
            when="Copies to or from the GPU hold up its kernels: blocking ones, by their line, and "
            "non-blocking ones on the model's stream",
            saving="The copies' own time, without their wait for earlier kernels",
        ),
        Check(
            TraceCosts,
            _in_trace,
            when="Copies between host and device run with no kernel beside them",
            saving="That time",
        ),
    ],
    shows_without_windows=lambda report: report.device_busy_share is not None,  # through NVML
)
