"""Python's garbage collector."""

from collections.abc import Iterator

from stepwatch.analysis.run.culprit import find_culprit, where_of
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.schema.parts import Finding
from stepwatch.store.rows import GC
from stepwatch.system.units import duration


def find(ledger: Ledger) -> Iterator[Finding]:
    samples, activity = ledger.samples, ledger.activity
    total_s = ledger.phase_cost_s(GC)
    if total_s < ledger.floor_s:
        return
    collecting = samples.in_phases(GC)
    asked = collecting & samples.where(lambda x: x.frames and x.frames[-1].callee == "gc.collect")
    is_asked_for = samples.is_mostly(collecting, asked)
    site, site_s = next(iter(samples.seconds_by(activity.site, collecting).items()), (None, 0.0))
    if site and not is_asked_for and site_s > samples.seconds(collecting) / 2:
        own_s = ledger.cost_s(activity.host & activity.at_site(site))
        if own_s > total_s:
            return  # the code that makes the garbage costs more still, and gets the finding

    culprit = find_culprit(samples, asked if is_asked_for else collecting)
    culprit = culprit if culprit and culprit.share >= 0.5 else None
    ledger.take_phase(GC)
    evidence = f"Python's garbage collector ran for {duration(total_s)}"
    if is_asked_for:
        evidence += f", because {culprit or 'the loop'} calls gc.collect()."
        advice = "Remove that call. Tensors are freed without it, unless they are in a cycle."
    else:
        evidence += f", mostly set off by the objects that {culprit} makes." if culprit else "."
        advice = (
            "Call gc.freeze() once set-up is done, and gc.set_threshold(100_000) so that it runs "
            "less often."
        )
    yield ledger.finding(
        "gc", where_of(culprit), total_s, total_s * (1 if is_asked_for else 0.9), evidence, advice
    )
