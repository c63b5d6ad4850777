"""A call that waits for the device, and so leaves it nothing to do while the host works."""

from collections.abc import Iterator

from stepwatch.analysis.culprit import find_culprit, main_callee, where_of
from stepwatch.analysis.findings.ledger import Ledger
from stepwatch.analysis.report import Finding
from stepwatch.store.rows import DATA, FORWARD, GC, OTHER

_HIDES_NEARLY_ALL = 0.8


def find(ledger: Ledger) -> Iterator[Finding]:
    samples, activity = ledger.samples, ledger.activity
    syncing = activity.syncing & samples.in_phases(FORWARD, OTHER)
    if not ledger.subject.device or not ledger.has_enough(syncing):
        return
    # The wait itself costs nothing. What costs is the work that the host could have done in it.
    waited_s = samples.seconds(syncing)
    idle_s = ledger.phase_cost_s(DATA) + ledger.phase_cost_s(GC) + ledger.cost_s(activity.host)
    total_s = min(waited_s, idle_s)
    if total_s < ledger.floor_s or total_s < _HIDES_NEARLY_ALL * idle_s:
        return
    culprit, callee = find_culprit(samples, syncing), main_callee(samples, syncing)
    ledger.take(activity.host)
    ledger.take_phase(DATA)
    ledger.take_phase(GC)
    name = str(culprit or "the loop").replace("the ", "The ", 1)
    yield ledger.finding(
        "device_sync",
        where_of(culprit),
        total_s,
        total_s * 0.9,
        f"{name} waits {ledger.per_step(waited_s)} for the device{f', in {callee}' * bool(callee)}."
        f" The device then has nothing queued, and idles {ledger.per_step(idle_s)} while the host "
        "gets the next step ready.",
        "Add such values up on the device, and read them every 10th step.",
    )
