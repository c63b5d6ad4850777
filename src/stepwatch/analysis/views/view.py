"""The data of a page's charts. Times are seconds; `bytes` are little-endian 32-bit floats."""

from msgspec import Struct


class Flame(Struct, frozen=True):
    """Each node comes before those inside it. The first is the root."""

    names: list[tuple[str, str, str]]  # name, place and kind
    name: list[int]
    depth: list[int]
    total_s: list[float]


class FlameChoice(Struct, frozen=True):
    title: str
    about: str
    brief: Flame
    whole: Flame | None = None  # with the libraries' frames too


class Level(Struct, frozen=True):
    """The steps in groups of `size`. Each array has a row for each group."""

    size: int
    mean_s: bytes  # a column for each phase
    slowest: list[int]  # the step. This and the next are empty where groups are single steps
    slowest_s: bytes


class StepDetail(Struct, frozen=True):
    index: int
    total_s: float
    in_order: bool  # whether `phases` are as they came, and not only totals
    phases: list[tuple[str, float, float]]  # name, start and length
    lanes: list[list[tuple[str, float, float]]]  # of spans or operators, likewise
    samples: int
    flame: Flame | None


class StepsChart(Struct, frozen=True):
    count: int
    numbers: list[int]  # empty where they count from 0
    phases: list[str]
    levels: list[Level]  # the finest first
    median_s: float
    usual_top_s: float  # which all but a few steps stay under
    left_out: list[tuple[int, int, str]]  # first step, the one after the last, and why
    slowest: list[int]
    details: list[StepDetail]


class Chart(Struct, frozen=True):
    title: str
    unit: str  # "bytes", "cores" or "share"
    time_s: list[float]
    lines: dict[str, list[float | None]]


class Track(Struct, frozen=True):
    """One rank's, or one trace's."""

    title: str
    steps: StepsChart | None
    charts: list[Chart]


class HeatLayer(Struct, frozen=True):
    title: str
    low_s: float
    high_s: float
    mean_s: bytes  # a row for each rank


class Heat(Struct, frozen=True):
    ranks: list[int]
    hosts: list[str]
    steps: list[tuple[int, int]]  # each column's first and last
    layers: list[HeatLayer]


class View(Struct, frozen=True):
    tracks: list[Track] = []
    flames: list[FlameChoice] = []
    heat: Heat | None = None
    settings: dict[str, str] = {}
