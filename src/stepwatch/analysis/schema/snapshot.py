"""The report on a memory snapshot. Field names are the JSON keys, and shares are 0 to 1."""

from typing import Literal

from msgspec import Struct

from stepwatch.analysis.schema.parts import Where

MemoryKind = Literal[
    "parameters", "gradients", "optimizer_state", "activations", "other", "unknown"
]
OomCause = Literal["full", "fragmentation", "unusable", "limit", "unknown"]


class SnapshotKind(Struct, frozen=True):
    """The allocated blocks of one kind."""

    kind: MemoryKind
    size_bytes: int
    blocks: int
    share: float


class SnapshotLine(Struct, frozen=True):
    """The blocks of one kind that one line allocated.

    Without a Python frame, `function` says why in brackets, and `file` and `line` are None.
    """

    function: str
    file: str | None
    line: int | None
    kind: MemoryKind
    size_bytes: int
    blocks: int
    share: float


class SnapshotState(Struct, frozen=True):
    """A device's memory at one moment. What is reserved is allocated, pending or free."""

    reserved_bytes: int
    allocated_bytes: int
    pending_bytes: int  # freed, but still in use by another stream
    free_bytes: int
    fragmented_bytes: int  # of those, in segments that also hold a block, and so can't go back
    private_free_bytes: int  # of the free ones, in private pools such as a CUDA graph's
    largest_free_bytes: int
    segments: int


class SnapshotOom(Struct, frozen=True):
    """One request that ran out of memory."""

    requested_bytes: int
    device_free_bytes: int | None  # outside the allocator's segments
    cause: OomCause
    where: Where | None
    state: SnapshotState | None  # None if the history does not fit the segments


class SnapshotDevice(Struct, frozen=True):
    """One device. `kinds` and `lines` are of the peak, or of `final` if there is no peak."""

    index: int
    entries: int
    has_expandable_segments: bool
    peak: SnapshotState | None
    peak_where: Where | None  # the line whose allocation reached the peak
    max_reserved_bytes: int
    final: SnapshotState
    kinds: list[SnapshotKind]
    lines: list[SnapshotLine]
    oom_count: int
    ooms: list[SnapshotOom]  # the last few, in their order


class SnapshotReport(Struct, frozen=True, kw_only=True):
    """The report on one `torch.cuda.memory` snapshot."""

    schema: int = 1
    kind: Literal["snapshot"] = "snapshot"
    file: str
    verdict: str
    advice: list[str]
    devices: list[SnapshotDevice]
    notes: list[str]
