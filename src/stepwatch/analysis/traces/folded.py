"""A trace as folded stacks, from which flame graphs are drawn."""

from collections import Counter

import numpy as np

from stepwatch.analysis.traces.callers import Paths
from stepwatch.analysis.traces.operators import operator_table
from stepwatch.analysis.traces.subject import Subject
from stepwatch.analysis.traces.tree import sum_by


def folded(subject: Subject, on_device: bool) -> str:
    """Each line has a stack, and its self time in microseconds.

    Stacks are Python's, down to the operator. Without those they are the operators' own nesting.
    """
    host, self_ns = subject.host, Counter[str]()
    if subject.callers.has_stacks:
        for row in operator_table(subject, "stack"):
            seconds = (row.self_device_s or 0) if on_device else row.self_s
            self_ns[";".join(filter(None, [row.group, _frame(row.name)]))] += round(seconds * 1e9)
    else:
        paths, work = Paths(host.tree), subject.work
        rows, times = (
            (work.operator, work.end - work.start) if on_device else (slice(-1), host.tree.self_ns)
        )
        sums = sum_by(paths.of_row[rows], times, len(paths.links))
        for path in np.flatnonzero(sums).tolist():
            names = map(_frame, map(host.name_of_label, paths.labels(path)))
            self_ns[";".join(names) or "(no operator)"] += int(sums[path])
    lines = [(" ".join(stack.split()), round(ns / 1000)) for stack, ns in sorted(self_ns.items())]
    return "".join(f"{stack} {microseconds}\n" for stack, microseconds in lines if microseconds)


def _frame(name: str) -> str:
    return name.replace(";", ",")
