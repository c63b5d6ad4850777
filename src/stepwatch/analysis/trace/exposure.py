"""Exposed communication in a trace: the time in which training waited for a collective."""

from typing import Final

import numpy as np

from stepwatch.analysis.trace.host import HostTree
from stepwatch.analysis.trace.intervals import FOREVER, NEVER, Intervals
from stepwatch.analysis.trace.tree import Mask, Rows
from stepwatch.analysis.trace.work import DeviceWork
from stepwatch.traces.columns import EventKind

HOST_COLLECTIVE: Final = r"(gloo|mpi):\w"

_COLLECTIVE_CALL = r"_?c10d\w*::|record_param_comms|symm_mem::"
_BETWEEN_OPERATORS_NS = 200_000  # Python's own time, in which the host is still at work
_LONGEST_LAG_NS = 10_000_000  # from gloo's waking a caller to its closing the collective's range


def on_the_host(host: HostTree, operators: Rows) -> Intervals:
    """The time from a thread's last operator to the end of a collective on another thread."""
    is_collective = host.named(HOST_COLLECTIVE, EventKind.ANNOTATION)
    if not is_collective.any():
        return NEVER
    free = host.during(is_collective) - _at_work(host, operators)
    ends = np.concatenate([[-FOREVER], np.sort(host.rows.end_ns[is_collective]), [FOREVER]])
    after = np.searchsorted(ends, free.end, "right")
    # gloo wakes the waiting thread first, and closes its range when it next gets a core.
    is_just_over = ends[after] <= free.end + np.minimum(free.end - free.start, _LONGEST_LAG_NS)
    return Intervals.of(free.start, np.where(is_just_over, free.end, ends[after - 1]))


def on_a_device(host: HostTree, work: DeviceWork, mask: Mask) -> Intervals:
    """Exposed communication, except while the host is still at work on the next kernel."""
    computes = mask & work.is_compute
    exposed = work.during(mask & work.is_communication) - work.during(computes)
    if not exposed:
        return exposed
    at_work = _at_work(host, host.top_operators, _BETWEEN_OPERATORS_NS)
    at_work -= host.during(work.waiting_calls)
    following = np.searchsorted(work.start[computes], exposed.end)
    ready_ns = np.where(work.is_linked, work.launched_ns, -FOREVER)[computes]
    ready_ns = np.minimum(exposed.end, np.append(ready_ns, FOREVER)[following])
    return exposed - (Intervals.of(exposed.start, ready_ns) & at_work)


def _at_work(host: HostTree, operators: Rows, bridging_ns: int = 0) -> Intervals:
    calling = host.during(host.named(_COLLECTIVE_CALL, EventKind.OPERATOR))
    return host.during(operators, bridging_ns) - calling
