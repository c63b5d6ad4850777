"""An optimizer that costs far more than the model's size explains."""

from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.savings import USUAL
from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.trace.costs import TraceCosts
from stepwatch.analysis.trace.timeline import UPDATE
from stepwatch.store.rows import OPTIMIZER
from stepwatch.system.units import counted
from stepwatch.traces.columns import EventKind

_MANY_KERNELS = 30  # in one update


def find(costs: TraceCosts) -> Iterator[Finding]:
    subject, phases = costs.subject, costs.summary.phases
    host, work, timeline = subject.host, subject.work, subject.timeline
    during, updates = timeline.phases[OPTIMIZER], timeline.own_rows(UPDATE)
    if not during:
        return
    idle_s = 0.0
    if costs.idle:
        idle_s = costs.on_average_s(min(x.launch_ns, (x.host & during).ns) for x in costs.idle)
        total_s = (phases["optimizer"].device_s or 0) + idle_s
        passes = (phases["forward"], phases["backward"])
        model_s = sum((each.device_s or 0) + (each.device_idle_s or 0) for each in passes)
    else:
        total_s, model_s = during.seconds, phases["forward"].total_s + phases["backward"].total_s

    def uses(pattern: str) -> bool:
        return bool(during.holds(host.rows.start_ns[host.named(pattern, EventKind.OPERATOR)]).any())

    is_fused = uses(r"aten::_fused_")
    kernels = np.count_nonzero(work.is_kernel & work.is_linked & during.holds(work.asked_ns))
    kernels_each = round(kernels / len(updates))
    one_by_one = kernels_each >= _MANY_KERNELS and not is_fused and not uses(r"aten::_foreach_")
    saving_s = total_s - max(USUAL * model_s, 0.1 * total_s)
    if saving_s < costs.floor_s or not (one_by_one or total_s >= model_s):
        return
    name = host.name_of(updates[0]).partition("#")[2].removesuffix(".step")
    evidence = (
        f"{name} costs {costs.per_step(total_s)}, against {costs.per_step(model_s)} for the "
        "forward and backward passes."
    )
    if kernels:
        evidence += f" Each update launches {counted(kernels_each, 'kernel')}."
    advice = f"Pass fused=True to {name}, or update all tensors at once with torch._foreach_*."
    if is_fused:
        advice = "Use batches twice as large, or accumulate two of them for each update."
    costs.explained_idle_s += min(idle_s, saving_s)
    yield costs.finding("optimizer", costs.where_during(during), saving_s, evidence, advice)
