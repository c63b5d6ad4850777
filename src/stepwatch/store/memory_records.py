"""The records of where memory goes, of what holds it when it grows, and of how a process died."""

from typing import Literal

from msgspec import Struct

from stepwatch.store.model_records import SourceLine
from stepwatch.store.numbers import Whole

LimitKind = Literal[
    "machine", "cgroup", "address space", "data size", "device", "device fraction", "shared"
]
Contents = Literal["tensors", "views", "graphs", "arrays", "objects"]
# A container that gains items; a value that is joined with more, or a graph that is added to; a
# buffer whose pages are being written for the first time; and garbage that awaits the collector.
Growth = Literal["items", "value", "buffer", "cycle"]
Shortage = Literal["device", "host", "killed worker", "shared memory"]


class MemoryLimit(Struct, frozen=True, array_like=True):
    """The limit that is nearest, and how much of it was left."""

    kind: LimitKind
    size_bytes: Whole
    free_bytes: Whole


class MemoryLevel(Struct, frozen=True, array_like=True):
    """The memory that a process holds between two steps, or in one that goes on for long.

    On the host that leaves out mapped files. In a loader's worker, a step is a batch.
    """

    time_ns: Whole
    step: Whole
    host_bytes: Whole
    device_bytes: Whole = 0  # in tensors
    is_in_step: bool = False
    is_evaluating: bool = False


class HolderRecord(Struct, frozen=True, array_like=True):
    """A variable or an attribute, with the memory that it keeps alive."""

    name: str
    growth: Growth | None  # None if it is only large
    contents: Contents
    is_on_device: bool
    size_bytes: Whole
    earlier_bytes: Whole  # at the search before
    items: Whole = 0
    place: SourceLine | None = None  # that adds to it
    capacity_bytes: Whole | None = None  # where it can grow only so far, or 0 if that is not known
    owner: str = ""  # "metric", "hooks" or "cache", which each have a remedy of their own
    cycle: str = ""  # as in "View.shader -> Shader.view"


class HolderSearch(Struct, frozen=True, array_like=True):
    """What one search of the script's objects found. The level's time is its start."""

    level: MemoryLevel
    until_ns: Whole
    holders: list[HolderRecord]
    host_bytes: Whole  # of all that it reached
    device_bytes: Whole
    heap_slack_bytes: Whole | None  # that malloc holds free
    is_complete: bool


class DatasetObjects(Struct, frozen=True, array_like=True):
    """The attribute of a forked loader's dataset that has the most in small Python objects."""

    name: str
    size_bytes: Whole
    objects: Whole
    place: SourceLine | None  # that sets it


class MemoryUse(Struct, frozen=True, array_like=True):
    """The parts of a training step's memory, on the device if the weights are there."""

    time_ns: Whole
    is_on_device: bool
    parameter_bytes: Whole  # with buffers
    gradient_bytes: Whole  # of all that is trained, whether they exist yet or not
    optimizer_bytes: Whole | None  # None until there has been an update
    expected_optimizer_bytes: Whole = 0
    activation_bytes: Whole | None = None  # saved for the backward pass
    resting_bytes: Whole | None = (
        None  # on a device: weights, state and all that came before the loop
    )
    passes_bytes: Whole | None = None  # the most that is known to be held in the two passes
    slack_bytes: Whole | None = (
        None  # on the host: what malloc held free as the backward pass began
    )
    measured_ns: Whole = 0  # a moment in the step whose activations those are
    peak_bytes: Whole = 0
    peak_phase: str = ""  # "" if it is not known
    limit: MemoryLimit | None = None  # of the device. What is free is all that tensors may take


class OomKills(Struct, frozen=True):
    """The processes that the kernel has killed for want of memory since recording began."""

    in_cgroup: Whole | None = None  # None where there is no count
    on_machine: Whole | None = None
    limit: MemoryLimit | None = None


class Exhaustion(Struct, frozen=True, array_like=True):
    """How memory stood when it ran out."""

    shortage: Shortage
    requested_bytes: Whole | None
    limit: MemoryLimit | None
    level: MemoryLevel
    device_slack_bytes: Whole = 0  # reserved by torch's allocator, and in no tensor
    oom_kills: OomKills = OomKills()
    is_in_model: bool = False  # it was building or moving a module


class FatalError(Struct, frozen=True, array_like=True):
    """The exception that ended a process."""

    time_ns: Whole
    step: Whole | None  # None before the loop
    type: str
    message: str
    phase: str  # "" if the traceback does not say
    place: SourceLine | None
    is_from_others: bool  # a collective failed, or a launcher passed a child's failure on
    exhaustion: Exhaustion | None = None
