"""Time in which the device had nothing to do, and that no other finding explains."""

from collections.abc import Iterator

from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.schema.parts import Finding
from stepwatch.store.rows import BACKWARD, DATA, FORWARD, GC, HOOKS, OPTIMIZER, OTHER

_PARTS = {
    "waiting for data": [DATA],
    "in garbage collection": [GC],
    "between the passes": [HOOKS, OTHER],
    "in the passes": [FORWARD, BACKWARD, OPTIMIZER],
}


def find(ledger: Ledger) -> Iterator[Finding]:
    parts_s = {name: float(ledger.idle_s[phases].sum()) for name, phases in _PARTS.items()}
    total_s = sum(parts_s.values())
    if not ledger.subject.device or total_s < ledger.floor_s:
        return
    parts = [f"{ledger.share(s):.0%} {name}" for name, s in parts_s.items() if s > total_s / 10]
    yield ledger.finding(
        "device_idle",
        None,
        total_s,
        None,
        f"The GPU idles {ledger.per_step(total_s)}, for no one reason: {', '.join(parts)}.",
        "Use larger batches, so that the GPU has more queued while the host works.",
    )
