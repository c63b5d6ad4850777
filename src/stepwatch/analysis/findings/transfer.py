"""Copies between the host and the device, during which no kernel runs."""

from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.run.culprit import find_culprit, where_of
from stepwatch.analysis.run.device.calls import called
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.schema.parts import Finding
from stepwatch.store.rows import BACKWARD, DATA, FORWARD, HOOKS, OPTIMIZER, OTHER

_FEWER_BYTES = "Send fewer bytes: keep on the GPU what does not change, and convert types there."


def find(ledger: Ledger) -> Iterator[Finding]:
    samples, device = ledger.samples, ledger.subject.device
    if not device:
        return
    copying = device.calls.copies[: len(samples)]
    copying = copying & samples.in_phases(DATA, FORWARD, BACKWARD, OPTIMIZER, HOOKS, OTHER)
    culprit = find_culprit(samples, copying, lambda stack: stack.under_trainer)
    is_back = samples.is_mostly(copying, samples.where(lambda stack: called(stack) == "cpu"))
    is_batch = samples.is_mostly(copying, samples.in_phases(DATA, FORWARD))
    is_sampled = ledger.has_enough(copying)

    # Even a small part is taken, or it would pass for slow input or slow Python.
    copy_s = np.bincount(
        samples.phase[copying], device.idle_s[: len(samples)][copying], len(ledger.left_s)
    )
    blocking_s, queued_s = float(copy_s.sum()), float(device.unseen_copy_s.sum())
    fetching_s = max(ledger.left_s[DATA], 1e-12)
    ledger.take(copying)
    ledger.left_s = np.maximum(0, ledger.left_s - device.unseen_copy_s)
    ledger.step_s[:, DATA] *= ledger.left_s[DATA] / fetching_s
    total_s = blocking_s * is_sampled + queued_s
    if total_s < ledger.floor_s:
        return

    if queued_s > blocking_s:
        evidence = (
            f"For {ledger.per_step(total_s)} the GPU has work queued but runs no kernel, as when "
            "a non_blocking copy is ahead of them on its stream."
        )
        advice = f"{_FEWER_BYTES} If they are on the model's stream, use a second one."
        yield ledger.finding("transfer", None, total_s, None, evidence, advice)
        return
    way = "from the GPU" if is_back else "to the GPU" if is_batch else "to or from the GPU"
    evidence = f"Copying {way} takes {ledger.per_step(total_s)}{f', in {culprit}' * bool(culprit)}."
    evidence += " No kernel runs meanwhile."
    advice = "Reduce the results on the GPU first, or copy them in fewer steps."
    if is_batch and not is_back:
        loader, names = ledger.subject.loader, ledger.subject.options
        advice = f"{_FEWER_BYTES} Copy the rest from pinned memory with non_blocking=True."
        if loader and not loader.pin_memory:
            advice += f" For a batch, give {names.loader} {names.loader_prefix}pin_memory=True."
    elif not is_back:
        advice = "Keep those tensors on the GPU, or copy them in fewer steps."
    yield ledger.finding("transfer", where_of(culprit), total_s, None, evidence, advice)
