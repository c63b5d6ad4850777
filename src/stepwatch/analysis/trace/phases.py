"""Phases over the whole trace and in each step, on the host and on the device."""

import numpy as np

from stepwatch.analysis.schema.parts import Phase
from stepwatch.analysis.schema.trace import Step
from stepwatch.analysis.trace.intervals import NEVER, Intervals
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.analysis.trace.tree import Amounts, sum_by
from stepwatch.store.rows import PHASES, SYNC
from stepwatch.traces.columns import Ints

_STUB = 0.1  # of the shortest other step


def phase_figures(subject: TraceData) -> tuple[dict[str, Phase], list[Step]]:
    """A device's work counts where it was launched. Several devices' times are averaged."""
    timeline, work, devices = subject.timeline, subject.work, subject.devices
    busy_ns = _busy_ns(subject)
    idle = [subject.window - work.during(mask) for mask in devices.values()]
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
            timeline.step_at(subject.host.rows.start_ns[x.rows]), x.values, len(start) + 1
        ).tolist()
        for x in subject.flops or (Amounts(step[:0], start[:0]),) * 2
    )
    steps = [
        Step(
            number=number,
            total_s=int(end[at] - start[at]) / 1e9,
            device_s=float(device_s[at]) if is_known else None,
            flops=counted[at] if subject.flops and not unknown[at] else None,
            phases=dict(zip(PHASES, host_s[at].tolist(), strict=True)),
        )
        for at, number in enumerate(timeline.step_numbers)
    ]
    return phases, steps


def whole_steps(steps: list[Step]) -> list[Step]:
    """A loop that ends while torch records leaves a last step with next to nothing in it."""
    last = steps[-1] if steps else None
    shortest_s = min((each.total_s for each in steps[:-1]), default=0)
    is_stub = last and last.total_s < _STUB * shortest_s and not last.phases["backward"]
    return steps[:-1] if is_stub else steps


def _busy_ns(subject: TraceData) -> Ints:
    """Each busy moment goes to one piece of work, and to communication only if nothing else ran."""
    work = subject.work
    busy_ns = np.zeros(len(work), np.int64)
    for on_device in subject.devices.values():
        taken: Intervals = NEVER
        for mask in (work.is_compute, work.is_communication, ~work.is_kernel):
            rows = np.flatnonzero(on_device & mask)
            start, end = work.start[rows], work.end[rows]
            start[1:] = np.clip(np.maximum.accumulate(end)[:-1], start[1:], end[1:])
            busy_ns[rows] = end - start - taken.ns_within(start, end)
            taken |= Intervals.of(start, end)
    return busy_ns
