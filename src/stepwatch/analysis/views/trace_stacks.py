"""A trace's operators as stacks with their time."""

from collections.abc import Mapping

from stepwatch.analysis.traces.callers import own_place
from stepwatch.analysis.traces.folded import ns_by_phase_and_stack, self_ns_by_stack
from stepwatch.analysis.traces.subject import Subject
from stepwatch.analysis.views.stacks import PHASE_NAMES, Name, Stacks

_NO_PHASE = Name("no one phase", "group")


def operator_stacks(subject: Subject, on_device: bool) -> Stacks:
    """As torch exports them."""
    return _of_trace(self_ns_by_stack(subject, on_device), has_phases=False)


def operators_by_phase(subject: Subject, on_device: bool) -> Stacks:
    return _of_trace(ns_by_phase_and_stack(subject, on_device), has_phases=True)


def _of_trace(found: Mapping[tuple[str, ...], int], has_phases: bool) -> Stacks:
    innermost = {path[-1] for path in found}
    names = {
        text: Name(
            text, "own" if own_place(text) else "operator" if text in innermost else "library"
        )
        for text in {text for path in found for text in path}
    }
    roots = {each.text: each for each in PHASE_NAMES} | {"": _NO_PHASE} if has_phases else names
    return {(roots[x[0]], *map(names.__getitem__, x[1:])): ns / 1e9 for x, ns in found.items()}
