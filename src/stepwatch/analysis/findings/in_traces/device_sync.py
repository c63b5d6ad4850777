"""Calls that wait for the device, and so leave it nothing to do while the host works."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.trace.costs import TraceCosts

_READS = ("aten::item", "aten::_local_scalar_dense", "aten::is_nonzero", "aten::equal")
_COPIES = ("aten::to", "aten::_to_copy", "aten::copy_")


def find(costs: TraceCosts) -> Iterator[Finding]:
    if not costs.idle:
        return
    host = costs.subject.host
    caused_s = costs.on_average_s(each.sync_ns.total() for each in costs.idle)
    if caused_s < costs.floor_s:
        return
    by_call = sum((each.sync_ns for each in costs.idle), Counter[int]())
    calls, caused_ns = np.array(list(by_call.items()), np.int64).T
    callers = host.called_operator(calls)
    names = np.array([host.short_name_of(row) for row in callers.tolist()], object)
    by_name = Counter[str]()
    for name, each_ns in zip(names, caused_ns.tolist(), strict=True):
        by_name[name] += each_ns
    name = by_name.most_common(1)[0][0]
    calls, caused_ns = calls[names == name], caused_ns[names == name]
    where = costs.subject.callers.where(
        host.rows.thread[calls], host.rows.start_ns[calls], caused_ns
    )
    waited_s = costs.on_average_s(each.waited_ns for each in costs.idle)
    evidence = (
        f"The host waits {costs.per_step(waited_s)} for the device, which then has nothing queued "
        f"and idles {costs.per_step(caused_s)}. The costliest wait is in {name}."
    )
    yield costs.finding("device_sync", where, caused_s, evidence, _advice(name))


def _advice(name: str) -> str:
    if name in _READS:
        return "Add such values up on the device, and read them every 10th step."
    if name in _COPIES:
        return (
            "Copy with non_blocking=True, from or into pinned memory, and read results less often."
        )
    if name.endswith("Synchronize"):
        return "Remove the call of synchronize(), or make it only every 10th step."
    return f"Avoid results of {name} that the host must read, such as sizes that depend on values."
