"""Divides a device's idle time in a trace by cause: data, late launches and synchronisation."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from stepwatch.analysis.schema.trace import Idle
from stepwatch.analysis.trace.host import HostTree
from stepwatch.analysis.trace.intervals import FOREVER, Intervals
from stepwatch.analysis.trace.timeline import TraceTimeline
from stepwatch.analysis.trace.tree import Mask
from stepwatch.analysis.trace.work import DeviceWork
from stepwatch.store.rows import DATA


@dataclass(frozen=True)
class IdleCauses:
    """The time in which a device had nothing to run, by cause."""

    data: Intervals
    host: Intervals  # the rest of the time in which the next piece of work was not yet launched
    other_ns: int
    unrecorded_ns: int
    sync_ns: Counter[int]  # the part of `host` that each waiting call caused, by its row
    waited_ns: int

    @property
    def launch_ns(self) -> int:
        return self.host.ns - self.sync_ns.total()

    def figures(self) -> Idle:
        times_ns = (self.data.ns, self.sync_ns.total(), self.launch_ns, self.other_ns)
        return Idle(*(each / 1e9 for each in (*times_ns, self.unrecorded_ns)))


def explain_idle(
    host: HostTree, work: DeviceWork, timeline: TraceTimeline, mask: Mask, window: Intervals
) -> IdleCauses:
    """Why the device whose work `mask` picks was idle during `window`."""
    gaps = window - work.during(mask)
    start, is_linked = work.start[mask], work.is_linked[mask]
    following = np.searchsorted(start, gaps.end)

    # A gap is in doubt if a launch with no kernel came after all that ran before it.
    unanswered_ns = np.sort(host.rows.start_ns[work.unanswered])
    asked_ns = np.where(is_linked, work.asked_ns[mask], -FOREVER)
    ran_before = np.searchsorted(start, gaps.start)
    since = np.append(-FOREVER, np.maximum.accumulate(asked_ns))[ran_before]
    until = np.minimum(gaps.end, np.append(work.asked_ns[mask], FOREVER)[following])
    in_doubt = np.searchsorted(unanswered_ns, until) > np.searchsorted(unanswered_ns, since)
    sure = Intervals(gaps.start[~in_doubt], gaps.end[~in_doubt])
    following = following[~in_doubt]

    launched_ns = np.minimum(sure.end, np.append(work.launched_ns[mask], FOREVER)[following])
    has_launch = np.append(is_linked, is_linked.any())[following]
    data = Intervals.of(sure.start, launched_ns) & timeline.phases[DATA]
    late = Intervals.of(sure.start[has_launch], launched_ns[has_launch]) - data
    sync_ns, waited_ns = _caused_by_waits(host, work, mask, late)
    other_ns = sure.ns - data.ns - late.ns
    return IdleCauses(data, late, other_ns, gaps.ns - sure.ns, sync_ns, waited_ns)


def _caused_by_waits(
    host: HostTree, work: DeviceWork, mask: Mask, late: Intervals
) -> tuple[Counter[int], int]:
    """The late launches that each waiting call caused, by its row, and the total wait.

    A host that had not waited would be that far ahead, and could be as late without harm.
    """
    calls = work.waiting_calls
    start, end = host.rows.start_ns[calls], host.rows.end_ns[calls]
    waited_ns = work.during(mask & work.is_kernel).ns_within(start, end)
    late_after_ns = late.ns_within(end, np.append(end[1:], FOREVER)[: len(end)])
    caused_ns = Counter[int]()
    lead_ns = longest_ns = culprit = 0
    for call, wait_ns, late_ns in zip(
        calls.tolist(), waited_ns.tolist(), late_after_ns.tolist(), strict=True
    ):
        # An earlier wait keeps the blame only while its lead is much the larger.
        if wait_ns > min(longest_ns, lead_ns) or 2 * wait_ns > longest_ns:
            culprit, longest_ns = call, wait_ns
        lead_ns += wait_ns
        if hidden_ns := min(lead_ns, late_ns):
            caused_ns[culprit] += hidden_ns
            lead_ns -= hidden_ns
    return caused_ns, int(waited_ns.sum())
