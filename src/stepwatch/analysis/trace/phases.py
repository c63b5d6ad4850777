"""A trace's table of phases, over the whole trace and in each step, on the host and the device."""

import numpy as np

from stepwatch.analysis.schema.parts import Phase
from stepwatch.analysis.schema.trace import Step
from stepwatch.analysis.trace.intervals import NEVER, Intervals, starts_without_overlap
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.analysis.trace.tree import Amounts, sum_by
from stepwatch.store.rows import PHASES, SYNC
from stepwatch.traces.columns import Ints

_STUB = 0.1  # of the shortest other step, under which a last step holds no batch


def phase_figures(trace: TraceData) -> tuple[dict[str, Phase], list[Step]]:
    """The phases and the steps.

    A device's work counts where it was launched. Several devices' times are averaged.
    """
    timeline, work, devices = trace.timeline, trace.work, trace.devices
    busy_ns = _busy_ns(trace)
    idle = [trace.window - work.during(mask) for mask in devices.values()]
    is_counted = work.is_linked & timeline.loop.holds(work.asked_ns)
    is_known = bool(is_counted.any())
    phases = {}
    for phase, (name, during) in enumerate(zip(PHASES, timeline.phases, strict=True)):
        launched = is_counted & during.holds(work.asked_ns) & ~work.is_communication
        if phase == SYNC:
            launched |= is_counted & work.is_communication
        phases[name] = Phase(
            total_s=during.seconds,
            share=during.ns / max(1, timeline.loop.ns),
            device_s=int(busy_ns[launched].sum()) / 1e9 / len(devices) if is_known else None,
            device_idle_s=sum((x & during).seconds for x in idle) / len(idle) if is_known else None,
        )

    start, end = timeline.step_start, timeline.step_end
    host_s = timeline.step_phase_s()
    step = timeline.step_at(work.asked_ns[is_counted])
    device_s = sum_by(step, busy_ns[is_counted], len(start) + 1) / 1e9 / max(1, len(devices))
    counted, unknown = (
        sum_by(
            timeline.step_at(trace.host.rows.start_ns[x.rows]), x.values, len(start) + 1
        ).tolist()
        for x in trace.flops or (Amounts(step[:0], start[:0]),) * 2
    )
    steps = [
        Step(
            number=number,
            total_s=int(end[at] - start[at]) / 1e9,
            device_s=float(device_s[at]) if is_known else None,
            flops=counted[at] if trace.flops and not unknown[at] else None,
            phases=dict(zip(PHASES, host_s[at].tolist(), strict=True)),
        )
        for at, number in enumerate(timeline.step_numbers)
    ]
    return phases, steps


def whole_steps(steps: list[Step]) -> list[Step]:
    """The steps, without the nearly empty one that is left if a loop ends while torch records."""
    last = steps[-1] if steps else None
    shortest_s = min((each.total_s for each in steps[:-1]), default=0)
    is_stub = last and last.total_s < _STUB * shortest_s and not last.phases["backward"]
    return steps[:-1] if is_stub else steps


def _busy_ns(trace: TraceData) -> Ints:
    """The busy time of each piece of a device's work, so that no moment counts twice.

    A moment goes to communication only if nothing else ran.
    """
    work = trace.work
    busy_ns = np.zeros(len(work), np.int64)
    for on_device in trace.devices.values():
        taken: Intervals = NEVER
        for mask in (work.is_compute, work.is_communication, ~work.is_kernel):
            rows = np.flatnonzero(on_device & mask)
            end = work.end[rows]
            start = starts_without_overlap(work.start[rows], end)
            busy_ns[rows] = end - start - taken.ns_within(start, end)
            taken |= Intervals.of(start, end)
    return busy_ns
