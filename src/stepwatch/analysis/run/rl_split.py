"""Whether a loop with rollouts is bound by its environment, by acting or by learning."""

import numpy as np

from stepwatch.analysis.run.loop import COLLECTING, MODEL_WORK
from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.analysis.run.roles.statements import is_training
from stepwatch.store.rows import BACKWARD, DATA, ENVIRONMENT, GC, OPTIMIZER, OTHER, ROLLOUT

_USUAL = 0.1  # of the passes, which no stack that was read in mid-change comes to


def split_in_words(loops: list[LoopData], wall_s: float) -> str:
    """The answer to the first question in RL, or nothing for any other loop."""
    phase_s = np.sum([each.paced_s for each in loops], axis=0)
    if not phase_s[COLLECTING].any():
        return ""
    parts_s = {
        "the environment": float(phase_s[ENVIRONMENT]),
        "acting" if phase_s[ENVIRONMENT] else "generating": float(phase_s[ROLLOUT]),
        "learning": sum(map(learning_s, loops)),
    }
    (first, largest_s), *others = sorted(parts_s.items(), key=lambda each: -each[1])
    rest = " and ".join(f"{name} {s / wall_s:.0%}" for name, s in others if s)
    return f"Of the loop, {first} takes {largest_s / wall_s:.0%}{f', {rest}' * bool(rest)}."


def learning_s(data: LoopData) -> float:
    """The passes and the optimizer, with their batches and the rest of the update's function."""
    samples = data.samples
    training = samples.in_phases(BACKWARD, OPTIMIZER) & samples.where(is_training)
    callers = samples.seconds_by(lambda x: x.own[-1].function if x.own else None, training)
    own = {x for x, seconds in callers.items() if seconds > _USUAL * samples.seconds(training)}
    own -= samples.functions(samples.in_phases(*COLLECTING))
    updating = samples.where(
        lambda x: any(y.function in own or y.is_torch("clip_grad.py") for y in x.frames)
    )
    passes_s = float(data.paced_s[[DATA, *MODEL_WORK]].sum())
    return passes_s + samples.seconds(updating & samples.in_phases(OTHER, GC))
