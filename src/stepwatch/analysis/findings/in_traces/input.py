"""Training that waits for its batches."""

from collections.abc import Iterator

from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.trace.costs import TraceCosts
from stepwatch.analysis.trace.intervals import Intervals
from stepwatch.analysis.trace.timeline import FETCH
from stepwatch.store.rows import DATA

_ONE_OFF = 0.8  # of all waiting, in the first fetch
_ENOUGH_FETCHES = 3


def find(costs: TraceCosts) -> Iterator[Finding]:
    host, timeline = costs.subject.host, costs.subject.timeline
    waits = [each.data for each in costs.idle] or [timeline.phases[DATA]]
    waited_s = costs.on_average_s(each.ns for each in waits)
    if waited_s < costs.floor_s:
        return
    rows = timeline.own_rows(FETCH)
    fetches = host.during(rows)
    has_workers = "MultiProcessing" in host.name_of(rows[0])
    first = Intervals(fetches.start[:1], fetches.end[:1])
    if (
        has_workers
        and len(fetches) >= _ENOUGH_FETCHES
        and (waits[0] & first).ns > _ONE_OFF * waits[0].ns
    ):
        costs.notes.append(
            "Nearly all waiting for data is in the first fetch, as when workers start, and so is "
            "no finding. If that recurs every epoch, pass persistent_workers=True."
        )
        return
    waiter = "The device" if costs.idle else "Training"
    evidence = f"{waiter} waits {costs.per_step(waited_s)} for its batch"
    if has_workers:
        evidence += ", which the DataLoader's workers make too slowly."
        advice = "Raise num_workers if cores are free, or do less for each sample."
    elif "SingleProcess" in host.name_of(rows[0]):
        evidence += ", which the training thread makes itself."
        advice = "Give the DataLoader workers (num_workers is 0), or do less for each sample."
    else:
        evidence += "."
        advice = "Make batches ahead of time in DataLoader workers, or do less for each sample."
    where = None if has_workers else costs.where_during(waits[0])
    if not where:
        advice += " `stepwatch run` names the slow function."
    yield costs.finding("input", where, waited_s, evidence, advice)
