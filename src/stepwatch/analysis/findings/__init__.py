"""One file for each kind of finding. Each takes the time that it explains out of the ledger."""

from collections.abc import Callable, Iterator

from stepwatch.analysis.findings import (
    checkpoint,
    device_idle,
    device_sync,
    gc,
    hooks,
    host_code,
    input,
    launch_bound,
    loader_startup,
    memory_growth,
    optimizer,
    oversubscription,
    recompile,
    slowdown,
    spikes,
    transfer,
    validation,
)
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.schema.parts import Finding

# In order: a cause that has a kind of its own comes before those that only describe its pattern.
FINDERS: tuple[Callable[[Ledger], Iterator[Finding]], ...] = (
    memory_growth.find,
    recompile.find,
    oversubscription.find,
    checkpoint.find,
    validation.find,
    transfer.find,
    device_sync.find,
    gc.find,
    hooks.find,
    loader_startup.find,
    slowdown.find,
    input.find,
    spikes.find,
    host_code.find,
    optimizer.find,
    device_sync.find_in_libraries,
    launch_bound.find,
    device_idle.find,
)
