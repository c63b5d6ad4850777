"""One rank's collectives, in the form in which they are matched with the others'."""

import re
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.trace.arguments import message_bytes
from stepwatch.analysis.trace.exposure import HOST_COLLECTIVE
from stepwatch.analysis.trace.host import HostTree
from stepwatch.analysis.trace.intervals import starts_without_overlap
from stepwatch.analysis.trace.kernel_names import short_name
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.store.rows import SYNC
from stepwatch.traces.columns import EventDetail, EventKind, Ints

_NAMES = {
    "allreduce": "all_reduce",
    "reducescatter": "reduce_scatter",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "sendrecv": "send_recv",
    "send": "send_recv",
    "recv": "send_recv",
    **{each: each for each in ("broadcast", "barrier", "reduce", "gather", "scatter")},
}
_BACKEND = re.compile(r"(nccl|gloo|mpi|xccl):")
_LEVELS = 3  # from the operator that launched a kernel up to the one that describes it


class CollectiveSeries(NamedTuple):
    """The calls of one kind in one step, by what they have in common on every rank."""

    name: str
    group: str
    step: int | None


class Calls(NamedTuple):
    """The calls of one series on one rank, in the order in which they were made."""

    duration_ns: Ints
    exposed_ns: Ints  # that training had to wait through
    size_bytes: Ints  # -1 if unknown


def collectives_of(trace: TraceData) -> dict[CollectiveSeries, Calls]:
    host, work, timeline = trace.host, trace.work, trace.timeline
    if len(trace.devices) > 1:  # which of them stands for this rank is unknown
        return {}
    if work.is_communication.any():
        rows = np.flatnonzero(work.is_communication)
        rows = rows[np.argsort(work.asked_ns[rows], kind="stable")]
        start, end, asked_ns = work.start[rows], work.end[rows], work.asked_ns[rows]
        holding_up = next(iter(trace.holding_up.values()))
        is_placed = work.is_linked[rows] | (not work.is_linked.any())
        columns = (work.operator[rows], work.rows.label[rows], work.rows.detail[rows])
    else:
        rows = np.flatnonzero(host.named(HOST_COLLECTIVE, EventKind.ANNOTATION))
        rows = rows[np.argsort(host.rows.start_ns[rows], kind="stable")]
        start, end = host.rows.start_ns[rows], host.rows.end_ns[rows]
        asked_ns, holding_up, is_placed = start, timeline.phases[SYNC], np.ones(len(rows), bool)
        columns = (rows.astype(np.int32), host.rows.label[rows], host.rows.detail[rows])

    steps = np.where(is_placed, timeline.step_at(asked_ns), -1)
    exposed_ns = holding_up.ns_within(starts_without_overlap(start, end), end)
    known: dict[tuple[object, ...], tuple[str, str, int]] = {}
    members: dict[CollectiveSeries, list[tuple[int, int]]] = {}
    calls = zip(steps.tolist(), *(column.tolist() for column in columns), strict=True)
    for at, (step, operator, label, detail) in enumerate(calls):
        if step < 0 and timeline.step_numbers:
            continue  # made before the first step, so other ranks' traces may lack it
        sources = ((label, detail), *_around(host, operator))
        if sources not in known:
            known[sources] = _describe(host, sources)
        name, group, size = known[sources]
        series = CollectiveSeries(name, group, timeline.step_numbers[step] if step >= 0 else None)
        members.setdefault(series, []).append((at, size))
    found = {}
    for series, pairs in members.items():
        places, sizes = np.array(pairs, np.int64).T
        found[series] = Calls((end - start)[places], exposed_ns[places], sizes.copy())
    return found


def _around(host: HostTree, row: int) -> list[tuple[int, int]]:
    found: list[tuple[int, int]] = []
    while row >= 0 and len(found) < _LEVELS:
        found.append((int(host.rows.label[row]), int(host.rows.detail[row])))
        row = int(host.tree.parent[row])
    return found


def _describe(host: HostTree, sources: tuple[tuple[int, int], ...]) -> tuple[str, str, int]:
    """A collective's name, group and size.

    The kernel's own name says least: all_to_all runs as SendRecv.
    """
    named = [(host.labels[label].name, host.columns.details[detail]) for label, detail in sources]
    stated = [(x.collective, x) for _, x in named if x.collective]
    stated += [(name.partition(":")[2], x) for name, x in named if _BACKEND.match(name)]
    kernel = short_name(named[0][0])
    texts = [text for text, _ in stated] + [name for name, _ in named if "c10d::" in name]
    name = next(filter(None, map(_common_name, [*texts, kernel])), kernel)
    detail = stated[0][1] if stated else EventDetail()
    size_bytes = message_bytes(detail)
    return name, detail.group, -1 if size_bytes is None else size_bytes


def _common_name(text: str) -> str | None:
    letters = text.lower().replace("_", "")
    return next((name for spelling, name in _NAMES.items() if spelling in letters), None)
