"""Time in which the device had nothing to do, and that no other finding explains."""

from collections.abc import Iterator

from stepwatch.analysis.findings.ledger import Ledger
from stepwatch.analysis.report import Finding
from stepwatch.store.rows import DATA, GC

_MIN_READINGS = 5


def find(ledger: Ledger) -> Iterator[Finding]:
    if not ledger.subject.device:
        return
    parts_s = {
        "waiting for data": ledger.phase_cost_s(DATA),
        "in garbage collection": ledger.phase_cost_s(GC),
        "in other Python code": ledger.cost_s(ledger.activity.host),
    }
    seen_s = sum(parts_s.values())
    utilization = _utilization(ledger)
    one_off_s = ledger.loop.wall_s - ledger.steady_s
    idle_s = (1 - (utilization or 0)) * ledger.loop.wall_s - one_off_s - ledger.explained_idle_s
    if utilization is not None and idle_s >= max(2 * ledger.floor_s, 2 * seen_s):
        yield ledger.finding(
            "device_idle",
            None,
            idle_s,
            None,
            f"The driver reports the device busy {utilization:.0%} of the time. It idles about "
            f"{ledger.per_step(idle_s)}, mostly between kernels, as the host can't launch them "
            "fast enough.",
            "Use larger batches, or torch.compile(mode='reduce-overhead').",
        )
    elif seen_s >= ledger.floor_s:
        parts = [f"{ledger.share(s):.0%} {name}" for name, s in parts_s.items() if s > seen_s / 10]
        yield ledger.finding(
            "device_idle",
            None,
            seen_s,
            None,
            f"The device idles at least {ledger.per_step(seen_s)}, for no one reason: "
            f"{', '.join(parts)}.",
            "Use larger batches, so that the device has more queued while the host works.",
        )


def _utilization(ledger: Ledger) -> float | None:
    readings = ledger.subject.growth_in_loop("device_utilization_samples") or 0
    total = ledger.subject.growth_in_loop("device_utilization_total") or 0
    return total / readings if readings >= _MIN_READINGS else None
