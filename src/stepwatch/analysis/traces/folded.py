"""A trace as stacks, from which flame graphs are drawn."""

from collections import Counter

import numpy as np

from stepwatch.analysis.traces.callers import Paths
from stepwatch.analysis.traces.kernel_names import short_name
from stepwatch.analysis.traces.operators import operator_table
from stepwatch.analysis.traces.subject import Subject
from stepwatch.analysis.traces.tree import sum_by


def self_ns_by_stack(subject: Subject, on_device: bool) -> Counter[tuple[str, ...]]:
    """Stacks are Python's, down to the operator. Without those they are the operators' nesting."""
    host, self_ns = subject.host, Counter[tuple[str, ...]]()
    if subject.callers.has_stacks:
        for row in operator_table(subject, "stack"):
            seconds = (row.self_device_s or 0) if on_device else row.self_s
            self_ns[(*filter(None, (row.group or "").split(";")), row.name)] += round(seconds * 1e9)
        return +self_ns
    paths, work = Paths(host.tree), subject.work
    rows, times = (
        (work.operator, work.end - work.start) if on_device else (slice(-1), host.tree.self_ns)
    )
    sums = sum_by(paths.of_row[rows], times, len(paths.links))
    for path in np.flatnonzero(sums).tolist():
        names = tuple(map(host.name_of_label, paths.labels(path)))
        self_ns[names or ("(no operator)",)] += int(sums[path])
    return +self_ns


def kernel_ns_by_stack(subject: Subject) -> Counter[tuple[str, ...]]:
    """The same stacks, down to the kernel."""
    host, work, self_ns = subject.host, subject.work, Counter[tuple[str, ...]]()
    if not len(work):
        return self_ns
    paths, python = (
        Paths(host.tree),
        subject.callers.stacks() if subject.callers.has_stacks else None,
    )
    callers = np.append(python.of_row, -1)[work.operator] if python else np.full(len(work), -1)
    keys = np.column_stack([callers, paths.of_row[work.operator], work.rows.label])
    distinct, which = np.unique(keys, axis=0, return_inverse=True)
    sums = sum_by(which.ravel(), work.end - work.start, len(distinct))
    for (caller, path, kernel), ns in zip(distinct.tolist(), sums.tolist(), strict=True):
        operators = list(map(host.name_of_label, paths.labels(path))) or ["(no operator)"]
        frames = (
            list(filter(None, python.text(caller).split(";"))) if python and caller >= 0 else []
        )
        outer = [*frames, operators[-1]] if frames else operators
        self_ns[(*outer, short_name(host.labels[kernel].name))] += ns
    return +self_ns
