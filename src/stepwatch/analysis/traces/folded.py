"""A trace as stacks, from which flame graphs are drawn."""

from collections import Counter

import numpy as np

from stepwatch.analysis.traces.callers import Paths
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
