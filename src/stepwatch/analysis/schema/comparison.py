"""A comparison. Field names are the JSON keys, and times are seconds a step, or another unit."""

from typing import Literal

from msgspec import Struct

# What times are given for: a step, unless the two sides' steps are not the same work.
Unit = Literal["step", "environment step", "generated token", "run"]


class Side(Struct, frozen=True):
    """One of the two runs or sets of traces that are compared."""

    path: str
    steps: int  # that were compared
    ranks: int
    trainings: int = 0


class StepChange(Struct, frozen=True):
    """How much a step's time changed."""

    before_s: float
    after_s: float
    change_share: float
    low_share: float | None  # with the next, the 95% interval
    high_share: float | None


class Change(Struct, frozen=True):
    """How much one phase, function, operator or kernel changed."""

    name: str
    file: str | None
    before_s: float
    after_s: float
    change_s: float


class FigureChange(Struct, frozen=True):
    """A rate, a latency or another figure of each side's own report. Its noise is not known."""

    name: str  # with its unit, as in "environment_steps_per_s"
    before: float
    after: float
    change_share: float
    is_estimate: bool = False  # on either side, as a hand-written environment's rate is


class Difference(Struct, frozen=True):
    """A setting that is not the same on both sides."""

    name: str
    before: str | None
    after: str | None


class TrainingChange(Struct, frozen=True):
    """How much a step's time changed in one training, against the one of the same number."""

    training: int
    step: StepChange
    settings: list[Difference]


class Gate(Struct, frozen=True):
    """The slowdown that a comparison may show, and whether it showed more."""

    threshold_share: float
    failed: bool


class Comparison(Struct, frozen=True, kw_only=True):
    """The report on what changed between two runs, or between two sets of traces."""

    schema: int = 1
    kind: Literal["comparison"] = "comparison"
    of: Literal["runs", "traces"]
    before: Side
    after: Side
    verdict: str
    step: StepChange
    quiet_step: StepChange | None
    gate: Gate | None
    phases: list[Change]
    device_phases: list[Change]
    functions: list[Change]
    worker_functions: list[Change]
    operators: list[Change]
    kernels: list[Change]
    settings: list[Difference]
    notes: list[str]
    unit: Unit = "step"
    figures: list[FigureChange] = []
    trainings: list[TrainingChange] = []
