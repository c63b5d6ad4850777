"""One file for each kind of finding. Those that compare ranks run once all traces are reduced."""

from collections.abc import Callable, Iterator

from stepwatch.analysis.findings.in_traces import (
    device_idle,
    device_sync,
    input,
    optimizer,
    transfer,
)
from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.trace.costs import TraceCosts

# device_idle comes last, and takes the idle time that the others leave.
_FINDERS: tuple[Callable[[TraceCosts], Iterator[Finding]], ...] = (
    input.find,
    transfer.find,
    device_sync.find,
    optimizer.find,
    device_idle.find,
)


def find_all(costs: TraceCosts) -> list[Finding]:
    return [] if costs.not_judged else [each for find in _FINDERS for each in find(costs)]
