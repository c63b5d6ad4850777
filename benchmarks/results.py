"""A measured figure beside its target."""

import random
import statistics
from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    name: str
    measured: str
    target: str = ""
    holds: bool | None = None

    def __str__(self) -> str:
        verdict = {True: "ok", False: "MISSED", None: ""}[self.holds]
        return f"{self.name:<48}{self.measured:<28}{self.target:<14}{verdict}".rstrip()


def median_with_interval(values: list[float]) -> tuple[float, float, float]:
    """The median and its 95% bootstrap interval."""
    draw = random.Random(0)
    medians = sorted(statistics.median(draw.choices(values, k=len(values))) for _ in range(2000))
    return statistics.median(values), medians[50], medians[-51]
