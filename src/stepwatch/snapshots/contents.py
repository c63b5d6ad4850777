"""What a snapshot holds, under torch's own keys. Keys that nothing here needs are ignored."""

from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Frames = Any  # a list of dicts as it was pickled, which `FrameReader` reads if it is needed


class TraceEntry(Struct, gc=False):
    """One thing that the allocator did. For a block, `size` is what was asked for."""

    action: str
    size: Natural
    addr: Natural = 0
    stream: int = 0
    frames: Frames = None
    device_free: Natural | None = None  # only for "oom"
    pool_id: tuple[int, int] = (0, 0)
    category: str | None = None  # only where the snapshot was made from a profile


class StoredBlock(Struct, gc=False):
    """A part of a segment, at the time of the snapshot."""

    size: Natural
    state: str
    address: Natural = 0  # which older snapshots lack, so the reader works it out
    frames: Frames = None
    history: Any = None  # up to torch 2.0, a list of dicts that hold the frames
    category: str | None = None


class StoredSegment(Struct):
    """Memory that the allocator has reserved, at the time of the snapshot."""

    address: Natural
    total_size: Natural
    blocks: Any  # pickled dicts at first, and a list of StoredBlock once it is read
    device: Natural = 0
    stream: int = 0
    segment_type: str = ""
    segment_pool_id: tuple[int, int] = (0, 0)
    is_expandable: bool = False


class AllocatorSettings(Struct):
    """The settings that decide how large a request's block is."""

    expandable_segments: bool = False
    max_split_size: int = -1  # -1 for none
    roundup_power2_divisions: dict[str, Natural] = {}  # by MiB, in powers of two


class DeviceSnapshot(NamedTuple):
    """One device's segments at the time of the snapshot, and the history that led to them."""

    device: int
    segments: list[StoredSegment]
    entries: list[TraceEntry]  # the oldest first
    settings: AllocatorSettings
