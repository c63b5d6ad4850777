"""What tables and charts show of the trainings in a run that has several."""

from itertools import accumulate

from stepwatch.analysis.schema.comparison import TrainingChange
from stepwatch.analysis.schema.parts import Training


def differing_settings(trainings: list[Training]) -> list[str]:
    """The names of the settings that are not the same in all, such as `lr` in a sweep over it."""
    names = dict.fromkeys(name for each in trainings for name in each.settings)
    return [name for name in names if len({each.settings.get(name) for each in trainings}) > 1]


def longest(trainings: list[Training], limit: int) -> list[int]:
    """The numbers of the trainings that took longest, in the order in which they ran."""
    return sorted(sorted(range(len(trainings)), key=lambda at: -trainings[at].loop_s)[:limit])


def most_changed(changes: list[TrainingChange], limit: int) -> list[TrainingChange]:
    """The trainings of a comparison that changed most, in the order in which they ran."""
    largest = sorted(changes, key=lambda each: -abs(each.step.change_share))[:limit]
    return sorted(largest, key=lambda each: each.training)


def chart_marks(trainings: list[Training]) -> list[tuple[int, float | None]]:
    """The number of each training's first step, with its median. Empty for a single training."""
    if len(trainings) < 2:
        return []
    firsts = accumulate((each.steps for each in trainings[:-1]), initial=0)
    return [(first, each.median_s) for first, each in zip(firsts, trainings, strict=True)]
