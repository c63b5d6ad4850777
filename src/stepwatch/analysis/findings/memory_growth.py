"""Memory that is still growing when the run ends."""

from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.run.loop import Floats
from stepwatch.analysis.schema.parts import Finding
from stepwatch.system.units import duration, size

_MIN_READINGS = 6
_MIN_GROWTH_BYTES = 75e6  # the allocator alone can add 50 MB before it settles
_BYTES_A_GRAPH = 10e6  # each that is compiled is kept
_PARTS = 4
_FAR_OFF_S = 7 * 24 * 3600

_KINDS = {
    "memory_bytes": "This process's memory",
    "worker_memory_bytes": "The loader workers' memory",
    "device_memory_bytes": "Peak device memory",
}


def find(ledger: Ledger) -> Iterator[Finding]:
    loop = ledger.loop
    # The first steps allocate what the rest reuse.
    settled_ns = int(loop.step_start_ns[min(ledger.steps - 1, ledger.warmup + ledger.steps // 10)])
    # So does the first window, which the allocator then keeps.
    closed_ns = [x.until_ns for x in ledger.subject.process.windows if x.until_ns]
    settled_ns = max([settled_ns, *closed_ns[:1]])
    readings = [
        x for x in ledger.subject.process.resources if settled_ns <= x.time_ns <= loop.end_ns
    ]
    if len(readings) < _MIN_READINGS:
        return
    times_ns = np.array([each.time_ns for each in readings], np.float64)
    steps = np.interp(times_ns, loop.step_start_ns, np.arange(ledger.steps))
    least_bytes = _MIN_GROWTH_BYTES + _BYTES_A_GRAPH * len(ledger.recompiles)
    for field, name in _KINDS.items():
        used = np.array([getattr(each, field) or 0 for each in readings], np.float64)
        per_step = _steady_growth(steps, used, least_bytes)
        if not per_step:
            continue
        per_s = per_step * (steps[-1] - steps[0]) / (times_ns[-1] - times_ns[0]) * 1e9
        free = None if field == "device_memory_bytes" else readings[-1].free_memory_bytes
        if free is not None and free / per_s > _FAR_OFF_S:
            continue
        evidence = f"{name} grows by {size(per_step)} a step, and has reached {size(used[-1])}."
        if free is not None:
            evidence += (
                f" At that rate the {size(free)} that are left run out in {duration(free / per_s)},"
                f" after {free / per_step:,.0f} more steps."
            )
        advice = (
            "Look for a list or dict that keeps each step's tensors. Keep loss.item(), not the "
            "loss, and no outputs or batches."
        )
        if field == "worker_memory_bytes":
            advice = "Look for a cache in the dataset, and keep its index in arrays, not in lists."
        yield ledger.finding("memory_growth", None, None, None, evidence, advice)
        return


def _steady_growth(steps: Floats, used: Floats, least_bytes: float) -> float | None:
    """Bytes a step, if every part of the run adds some. A cache that has filled up adds none."""
    marks = np.linspace(steps[0], steps[-1], _PARTS + 1)
    lasting = np.minimum.accumulate(used[::-1])[::-1]  # what was never given back
    gains = np.diff(np.interp(marks, steps, lasting))
    if gains.sum() < least_bytes or gains.min() < 0.4 * gains.mean() or steps[-1] <= steps[0]:
        return None
    return float(gains.sum() / (steps[-1] - steps[0]))
