"""Whether a step's work follows the length of its episode, as in REINFORCE.

Only medians are compared, since one step that the machine interrupts can outweigh all the others.
"""

import numpy as np

from stepwatch.analysis.run.loop import COLLECTING, Floats, Loop
from stepwatch.store.rows import BACKWARD, OPTIMIZER

_LEAST_ROLLOUTS, _LEAST_COMPARED = 20, 3
_SHORTEST = 0.05  # of the steps, since episodes may reach their limit early in a run
_LONGEST = 0.2  # of the backward passes' time, which a few rare episodes may hold
_LONGER = 1.5  # times. With less, no step would pass for a slow one


def follows_its_episodes(loop: Loop) -> bool:
    if not loop.phase_s[COLLECTING].any():
        return False
    step_ns = loop.step_phase_ns[1:].astype(np.float64)
    collecting_ns = step_ns[:, COLLECTING].sum(axis=1)
    # A hooked rollout ends the step before, and one that samples show begins its own.
    return _follows(collecting_ns[:-1], step_ns[1:]) or _follows(collecting_ns, step_ns)


def _follows(collecting_ns: Floats, step_ns: Floats) -> bool:
    """Whether the longest backward passes have longer rollouts than the shortest."""
    steps, backward_ns = np.flatnonzero(collecting_ns), step_ns[:, BACKWARD]
    if len(steps) < _LEAST_ROLLOUTS:
        return False
    order = steps[np.argsort(backward_ns[steps])]
    long = np.searchsorted(np.cumsum(backward_ns[order[::-1]]), _LONGEST * backward_ns[steps].sum())
    shortest = order[: max(_LEAST_COMPARED, int(_SHORTEST * len(order)))]
    longest = order[-max(_LEAST_COMPARED, int(long)) :]

    def growth(times_ns: Floats) -> float:
        return float(np.median(times_ns[longest]) / max(1.0, float(np.median(times_ns[shortest]))))

    # An update is the same work after any episode, so it shows the machine's own drift.
    drift = max(1.0, growth(step_ns[:, OPTIMIZER]))
    return min(growth(collecting_ns), growth(backward_ns)) >= _LONGER * drift
