"""A trace's operators as stacks with their time, for flame graphs and exports."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from stepwatch.analysis.schema.trace import ANY_STEP
from stepwatch.analysis.trace.callers import Paths, own_place
from stepwatch.analysis.trace.kernel_names import short_name
from stepwatch.analysis.trace.operators import operator_table
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.analysis.trace.tree import sum_by
from stepwatch.analysis.views.stacks import PHASE_NAMES, Name, Stacks
from stepwatch.store.rows import PHASES, SYNC
from stepwatch.traces.columns import Ints

_NO_PHASE = Name("no one phase", "group")
_NEARLY_ALL = 0.9  # of a range, from which it belongs to one phase


def operator_stacks(trace: TraceData, on_device: bool) -> Stacks:
    """Self time by Python stack, as torch exports it, or by nesting if none was recorded."""
    host, self_ns = trace.host, Counter[tuple[str, ...]]()
    if trace.callers.has_stacks:
        for row in operator_table(trace, "stack"):
            seconds = (row.self_device_s or 0) if on_device else row.self_s
            self_ns[(*filter(None, (row.group or "").split(";")), row.name)] += round(seconds * 1e9)
        return _as_stacks(+self_ns, has_phases=False)
    paths, work = Paths(host.tree), trace.work
    rows, times = (
        (work.operator, work.end - work.start) if on_device else (slice(-1), host.tree.self_ns)
    )
    sums = sum_by(paths.of_row[rows], times, len(paths.links))
    for path in np.flatnonzero(sums).tolist():
        names = tuple(map(host.name_of_label, paths.labels(path)))
        self_ns[names or ("(no operator)",)] += int(sums[path])
    return _as_stacks(+self_ns, has_phases=False)


def operators_by_phase(trace: TraceData, on_device: bool) -> Stacks:
    """Self time by stack, under each one's phase. On a device, a stack ends in its kernel."""
    host, work, self_ns = trace.host, trace.work, Counter[tuple[str, ...]]()
    if on_device:
        rows, times, leaves = work.operator, work.end - work.start, work.rows.label
        phases = np.where(
            work.is_communication, SYNC, _phases(trace, work.asked_ns, work.asked_ns + 1)
        )
    else:
        rows, times = np.arange(len(host.tree), dtype=np.int32), host.tree.self_ns
        leaves, phases = np.full(len(rows), -1), _phases(trace, host.tree.start, host.tree.end)
    if not len(rows):
        return {}
    paths = Paths(host.tree)
    python = trace.callers.stacks() if trace.callers.has_stacks else None
    callers = np.append(python.of_row, -1)[rows] if python else np.full(len(rows), -1)
    keys = np.column_stack([phases, callers, paths.of_row[rows], leaves])
    distinct, which = np.unique(keys, axis=0, return_inverse=True)
    sums = sum_by(which.ravel(), times, len(distinct))
    for (phase, caller, path, leaf), ns in zip(distinct.tolist(), sums.tolist(), strict=True):
        operators = [x for x in map(host.name_of_label, paths.labels(path)) if x != ANY_STEP]
        frames = python.text(caller).split(";") if python and caller >= 0 else []
        outer = [*filter(None, frames), *operators[-1:]] if any(frames) else operators
        kernel = [short_name(host.labels[leaf].name)] if on_device else []
        if outer or kernel:
            self_ns[(PHASES[phase] if phase >= 0 else "", *outer, *kernel)] += ns
    return _as_stacks(+self_ns, has_phases=True)


def _as_stacks(found: Mapping[tuple[str, ...], int], has_phases: bool) -> Stacks:
    innermost = {path[-1] for path in found}
    names = {
        text: Name(
            text, "own" if own_place(text) else "operator" if text in innermost else "library"
        )
        for text in {text for path in found for text in path}
    }
    roots = {each.text: each for each in PHASE_NAMES} | {"": _NO_PHASE} if has_phases else names
    return {(roots[x[0]], *map(names.__getitem__, x[1:])): ns / 1e9 for x, ns in found.items()}


def _phases(trace: TraceData, start: Ints, end: Ints) -> Ints:
    """The phase that holds nearly all of each range, or -1."""
    found = np.full(len(start), -1)
    for phase, during in enumerate(trace.timeline.phases):
        if during:
            found[during.ns_within(start, end) > _NEARLY_ALL * (end - start)] = phase
    return found
