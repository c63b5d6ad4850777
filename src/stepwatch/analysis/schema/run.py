"""The whole report on a run. Field names are the JSON keys."""

from typing import Literal

from msgspec import Struct

from stepwatch.analysis.schema.parts import (
    Bound,
    Environment,
    Failure,
    Finding,
    Generation,
    HotFunction,
    HotLine,
    MemorySummary,
    ModelSummary,
    Phase,
    ProfileFile,
    Resources,
    RunInfo,
    SpanSummary,
    Status,
    Steps,
    Training,
    Where,
    WorkerFunction,
    WorkerLine,
)
from stepwatch.analysis.schema.trace import Device, Kernel, Module, Operator, RooflinePoint
from stepwatch.store.records import SANITY_CHECK


class KeptWindow(Struct, frozen=True):
    """An operator window whose trace is still in the run folder."""

    path: str
    rank: int
    trigger: str
    first_step: int
    steps: int


class SlowerPart(Struct, frozen=True):
    """An operator's or a module's self time in a step, before and after steps turned slow."""

    name: str
    normal_s: float
    slow_s: float


class Slowdown(Struct, frozen=True):
    """A window of slow steps, against the same rank's first window."""

    rank: int
    normal_step: int
    slow_step: int
    normal_s: float
    slow_s: float
    operators: list[SlowerPart]
    modules: list[SlowerPart]


class Windows(Struct, frozen=True):
    """A run's operator windows. Counts and the stall are all ranks', and FLOPs are one rank's."""

    requested: int = 0
    captured: int = 0
    stall_s: float = 0.0
    kept: list[KeptWindow] = []
    flops_per_step: float | None = None
    flops_per_s: float | None = None
    utilization: float | None = None
    slowdown: Slowdown | None = None


class Quantiles(Struct, frozen=True):
    """How a figure is spread over the ranks."""

    min: float
    median: float
    p95: float
    max: float


class Outlier(Struct, frozen=True):
    """One rank's mean step, as its own work and its waiting for the others."""

    rank: int
    host: str
    work_s: float
    sync_s: float


class RankSpread(Struct, frozen=True):
    """How far the ranks' mean steps lie apart."""

    hosts: int
    work_s: Quantiles
    sync_s: Quantiles
    outliers: list[Outlier]


class Thread(Struct, frozen=True):
    """One thread's stack at a standstill."""

    name: str
    frames: list[Where]  # the outermost first


class Stalled(Struct, frozen=True):
    """Ranks that stand at one place, with the first one's threads."""

    ranks: list[int]
    threads: list[Thread]


class RunReport(Struct, frozen=True, kw_only=True):
    """The report on a run, or on one stage of a trainer."""

    schema: int = 1
    kind: Literal["run"] = "run"
    status: Status
    failure: Failure | None = None
    stage: str | None = None
    ranks: int
    attempts: int = 1
    startup_s: float
    loop_s: float
    bound: Bound | None = None
    device_busy_share: float | None = None
    steps: Steps
    phases: dict[str, Phase]
    model: ModelSummary | None = None
    trainings: list[Training] = []
    environment: Environment | None = None
    generation: Generation | None = None
    spans: list[SpanSummary]
    resources: Resources | None
    memory: MemorySummary | None = None
    verdict: str
    findings: list[Finding]
    functions: list[HotFunction]
    lines: list[HotLine] = []
    worker_functions: list[WorkerFunction]
    worker_lines: list[WorkerLine] = []
    function_profiles: list[ProfileFile]
    rank_spread: RankSpread | None = None
    stalled: list[Stalled] = []
    windows: Windows = Windows()
    operators: list[Operator] = []
    modules: list[Module] = []
    kernels: list[Kernel] = []
    device: Device | None = None
    other_stages: "list[RunReport]" = []
    notes: list[str]
    run: RunInfo
    roofline: list[RooflinePoint] = []


def is_on_device(report: RunReport) -> bool:
    return any(each.device_s is not None for each in report.phases.values())


def shown_stages(report: RunReport) -> list[RunReport]:
    """The main one first. A sanity check is only mentioned, as part of start-up."""
    return [report, *(each for each in report.other_stages if each.stage != SANITY_CHECK)]
