"""Time in which the device had nothing to do, and that no other finding explains."""

from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.trace.costs import TraceCosts
from stepwatch.analysis.trace.intervals import Intervals
from stepwatch.store.rows import PHASES
from stepwatch.system.units import duration

_LONG_GAP_NS = 1_000_000
_FEWER_KERNELS = "Use larger batches, or torch.compile(mode='reduce-overhead')."


def find(costs: TraceCosts) -> Iterator[Finding]:
    if not costs.idle:
        return
    work, timeline = costs.subject.work, costs.subject.timeline
    launch_s = costs.on_average_s(each.launch_ns for each in costs.idle) - costs.explained_idle_s
    other_s = costs.on_average_s(each.other_ns for each in costs.idle)
    if launch_s + other_s < costs.floor_s:
        return
    evidence = f"The device idles {costs.per_step(launch_s + other_s)}"
    late, where, advice = costs.idle[0].host, None, _FEWER_KERNELS
    is_long = late.end - late.start >= _LONG_GAP_NS
    pauses = Intervals(late.start[is_long], late.end[is_long])
    if other_s > launch_s and not work.is_linked.any():
        evidence += ". No launches were recorded, so the cause is unknown."
        advice = "Profile with the CPU among the activities."
    elif other_s > launch_s:
        evidence += ", mostly between kernels that were already queued."
    elif 2 * pauses.ns > late.ns:
        phase = PHASES[int(np.argmax([(pauses & each).ns for each in timeline.phases]))]
        longest_s = int((pauses.end - pauses.start).max()) / 1e9
        evidence += (
            f", mostly in pauses of up to {duration(longest_s)} in which the host launches "
            f"nothing. They are longest in the phase '{phase}'."
        )
        where = costs.where_during(pauses)
        advice = "Move that host code out of the loop, or run it less often."
        if operator := timeline.main_operator(pauses):
            evidence += f" The host spends them in {operator}."
            advice = f"Run {operator} on the device, or in the loader's workers, or less often."
        elif not where:
            advice += " `stepwatch run` names the function."
    else:
        typical_s = float(
            np.median((work.end - work.start)[work.is_kernel | ~work.is_kernel.any()])
        )
        evidence += (
            f", as the host can't launch kernels fast enough: a typical one runs for "
            f"{duration(typical_s / 1e9)}."
        )
    if launch_s >= other_s:
        costs.notes.append(
            "The profiler slows the host, most of all with stacks or shapes, so the device idles "
            "more in a trace than without one."
        )
    yield costs.finding("device_idle", where, launch_s + other_s, evidence, advice)
