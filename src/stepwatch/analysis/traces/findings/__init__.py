"""One file for each kind of finding. Those that compare ranks run once all traces are reduced."""

from collections.abc import Callable, Iterator

from stepwatch.analysis.report import Finding
from stepwatch.analysis.traces.findings import device_idle, device_sync, input, optimizer, transfer
from stepwatch.analysis.traces.findings.costs import Costs

# device_idle comes last, and takes the idle time that the others leave.
_FINDERS: tuple[Callable[[Costs], Iterator[Finding]], ...] = (
    input.find,
    transfer.find,
    device_sync.find,
    optimizer.find,
    device_idle.find,
)


def find_all(costs: Costs) -> list[Finding]:
    return [] if costs.not_judged else [each for find in _FINDERS for each in find(costs)]
