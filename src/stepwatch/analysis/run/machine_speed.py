"""How fast the machine ran Python, by the fixed piece of work that is timed as a run goes on."""

import numpy as np

from stepwatch.analysis.run.loop import Floats, Loop
from stepwatch.store.reader import StoredProcess

# What that work takes on the machine whose costs analysis takes as usual.
USUAL_REFERENCE_S = 14e-6
_MAX_FACTOR = 4.0  # either way. So small a piece of work is no guide to a machine that different


def reference_times_s(process: StoredProcess, loop: Loop | None = None) -> Floats:
    """All readings, or those taken during the loop. Runs from early releases have none."""
    times_ns = [
        each.reference_ns
        for each in process.resources
        if (each.reference_ns or 0) > 0
        and (not loop or loop.start_ns <= each.time_ns <= loop.end_ns)
    ]
    return np.array(times_ns, np.float64) / 1e9


def machine_slowness(process: StoredProcess) -> float:
    """What to multiply a usual cost of Python's or torch's overhead by. 1 if it was not measured.

    It says nothing of kernels, memory, disks or networks.
    """
    times_s = reference_times_s(process)
    if not len(times_s):
        return 1.0
    return float(np.clip(np.median(times_s) / USUAL_REFERENCE_S, 1 / _MAX_FACTOR, _MAX_FACTOR))
