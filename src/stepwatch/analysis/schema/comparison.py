"""A comparison. Field names are the JSON keys, and times are seconds a step."""

from typing import Literal

from msgspec import Struct


class Side(Struct, frozen=True):
    """One of the two runs or sets of traces that are compared."""

    path: str
    steps: int  # that were compared
    ranks: int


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


class Difference(Struct, frozen=True):
    """A setting that is not the same on both sides."""

    name: str
    before: str | None
    after: str | None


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
