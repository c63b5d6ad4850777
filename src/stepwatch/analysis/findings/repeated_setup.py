"""Set-up that a sweep does again for each training."""

from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.findings._advice import edit
from stepwatch.analysis.findings._kind import Cause, Check, Kind
from stepwatch.analysis.run.culprit import find_culprit
from stepwatch.analysis.run.ledger import MIN_SAMPLES
from stepwatch.analysis.run.loop import Mask
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.run.trainings import Sweep
from stepwatch.analysis.savings import WORTH_A_FINDING
from stepwatch.analysis.stacks import Frame, Stack
from stepwatch.store.records import Function
from stepwatch.system.units import duration

_MAX_CAUSES = 3  # functions, after which the rest is too small to be one
_MOST_TRAININGS = 0.5  # must have run it, or it is one training's own


def detect(sweep: Sweep) -> Iterator[Cause]:
    if not sweep.setups:
        return
    samples = Samples.joined([each.samples for each in sweep.setups])
    turn = np.repeat(np.arange(len(sweep.setups)), [len(each.samples) for each in sweep.setups])
    left = samples.where(lambda stack: not _must_be_repeated(stack))
    floor_s = WORTH_A_FINDING * sweep.wall_s
    for _ in range(_MAX_CAUSES):
        if samples.seconds(left) < floor_s or not (culprit := find_culprit(samples, left)):
            return
        own = left & _under(samples, culprit.frame.function)
        left &= ~own
        total_s, turns = samples.seconds(own), len(np.unique(turn[own]))
        culprit = find_culprit(samples, own) or culprit
        times = turns + _ran_at(sweep.first, culprit.frame)
        is_repeated = times > max(1, _MOST_TRAININGS * len(sweep.setups))
        if total_s < floor_s or own.sum() < MIN_SAMPLES or not is_repeated:
            continue
        evidence = (
            f"{str(culprit).replace('the ', 'The ', 1)} ran {times:,} times, before one training "
            f"after another, and takes {duration(total_s / turns)} each time.{culprit.on_its_calls}"
        )
        share = total_s / sweep.wall_s
        words = (
            "Build it once and reuse it, as far as it does not depend on what the trainings vary."
        )
        yield Cause(culprit.where, share, evidence, [edit(words, saving_share=share)])


def _ran_at(samples: Samples | None, place: Frame) -> bool:
    stacks = samples.stacks if samples else []
    return any(frame[:2] == place[:2] for stack in stacks for frame in stack.own)


def _under(samples: Samples, function: Function) -> Mask:
    return samples.where(lambda stack: any(frame.function == function for frame in stack.own))


def _must_be_repeated(stack: Stack) -> bool:
    """Each training needs new weights and a new optimizer, and imports happen once anyway."""
    files = ("nn/init.py", "optim/optimizer.py")
    return any(
        "importlib" in frame.function.file
        or any(map(frame.is_torch, files))
        or (
            frame.function.package == "torch"
            and "nn/modules/" in frame.function.file
            and not stack.in_model
        )
        for frame in stack.frames
    )


KIND = Kind(
    name="repeated_setup",
    title="Set-up that is repeated",
    checks=[
        Check(
            Sweep,
            detect,
            when="A function runs before most of a run's [trainings](loops.md#sweeps). Building "
            "the model and its optimizer does not count",
            saving="All of it, after the first time",
        )
    ],
    is_per_function=True,
)
