"""The data of a page's charts. Times are seconds; `bytes` are little-endian 32-bit floats."""

from msgspec import Struct


class Flame(Struct, frozen=True):
    """A flame graph as columns. The first node is the root, and each comes before those in it."""

    names: list[tuple[str, str, str]]  # name, place and kind
    name: list[int]
    depth: list[int]
    total_s: list[float]


class FlameChoice(Struct, frozen=True):
    """One entry in the page's menu of flame graphs."""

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
    """What the page shows for a step that is picked: its phases, spans and stacks."""

    index: int
    total_s: float
    in_order: bool  # whether `phases` are as they came, and not only totals
    phases: list[tuple[str, float, float]]  # name, start and length
    lanes: list[list[tuple[str, float, float]]]  # of spans or operators, likewise
    samples: int
    flame: Flame | None


class StepsChart(Struct, frozen=True):
    """The chart of every step's phases."""

    count: int
    numbers: list[int]  # empty where they count from 0
    phases: list[str]
    levels: list[Level]  # the finest first
    median_s: float
    usual_top_s: float  # which all but a few steps stay under
    left_out: list[tuple[int, int, str]]  # first step, the one after the last, and why
    slowest: list[int]
    details: list[StepDetail]
    trainings: list[tuple[int, float | None]] = []  # first step and median, if there are several


class Chart(Struct, frozen=True):
    """A line chart over time, or over steps."""

    title: str
    unit: str  # "bytes", "cores" or "share"
    time_s: list[float]
    lines: dict[str, list[float | None]]
    steps: list[float] = []  # in place of the times
    marks: list[tuple[float, str]] = []  # steps, with what happened there


class Track(Struct, frozen=True):
    """The charts of one rank, or of one trace."""

    title: str
    steps: StepsChart | None
    charts: list[Chart]


class HeatLayer(Struct, frozen=True):
    """One figure of the heat map, with the times at the two ends of its colour scale."""

    title: str
    low_s: float
    high_s: float
    mean_s: bytes  # a row for each rank


class Heat(Struct, frozen=True):
    """The heat map of ranks by steps."""

    ranks: list[int]
    hosts: list[str]
    steps: list[tuple[int, int]]  # each column's first and last
    layers: list[HeatLayer]


class View(Struct, frozen=True):
    """All that a page draws for one stage of a run, or for some traces."""

    tracks: list[Track] = []
    flames: list[FlameChoice] = []
    heat: Heat | None = None
    settings: dict[str, str] = {}
