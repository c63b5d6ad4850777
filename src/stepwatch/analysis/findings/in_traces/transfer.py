"""Copies between host and device, with no kernel running beside them."""

from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.trace.costs import TraceCosts
from stepwatch.analysis.trace.tree import sum_by
from stepwatch.system.units import size
from stepwatch.traces.columns import EventKind

_CROSSING = r".*(HtoD|DtoH|HostToDevice|DeviceToHost)"
_SMALL_BYTES = 65_536


def find(costs: TraceCosts) -> Iterator[Finding]:
    subject = costs.subject
    host, work = subject.host, subject.work
    crosses = host.labelled(_CROSSING, EventKind.COPY)[work.rows.label]
    if not crosses.any():
        return
    exposed_s = costs.on_average_s(
        ((work.during(mask & crosses) - work.during(mask & work.is_kernel)) & subject.window).ns
        for mask in subject.devices.values()
    )
    if exposed_s < costs.floor_s:
        return
    duration_ns = work.end - work.start
    label = sum_by(work.rows.label[crosses], duration_ns[crosses], len(host.labels)).argmax()
    copy = next(each for each in costs.summary.copies if each.name == host.labels[label].name)
    evidence = (
        f"Copies between host and device take {costs.per_step(exposed_s)} in which no kernel "
        f"runs, mostly {copy.name}"
    )
    if copy.size_bytes and copy.bytes_per_s:
        evidence += f": {size(copy.size_bytes / copy.calls)} each, at {size(copy.bytes_per_s)}/s"
    if copy.size_bytes and copy.size_bytes / copy.calls < _SMALL_BYTES:
        advice = "Join small tensors before copying them, or keep them on the device."
    elif "DtoH" in copy.name or "DeviceToHost" in copy.name:
        advice = "Reduce results on the device and copy less, into pinned memory."
    elif "Pinned" in copy.name:
        advice = "Copy the next batch on a second stream, or send it in a smaller dtype."
    else:
        advice = (
            "Give the DataLoader pin_memory=True and copy with non_blocking=True. Send images as "
            "uint8, and convert them on the device."
        )
    rows = np.flatnonzero((work.rows.label == label) & (work.launch >= 0))
    threads = host.rows.thread[work.launch[rows]]
    where = subject.callers.where(threads, work.asked_ns[rows], duration_ns[rows])
    yield costs.finding("transfer", where, exposed_s, f"{evidence}.", advice)
