"""A trace as columns, in the file's order. Times are nanoseconds after `base_ns`."""

import enum
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwatch.traces.errors import Damage

Ints = NDArray[np.int64]
Ids = NDArray[np.int32]


class EventKind(enum.IntEnum):
    """What an event in a trace is."""

    # On the host. Of two events with the same times, the earlier kind holds the later.
    ANNOTATION = 0
    OPERATOR = 1
    RUNTIME = 2
    FRAME = 3
    # On a device.
    KERNEL = 4
    COPY = 5
    MEMSET = 6
    IGNORED = 7  # known, and neither work nor a call
    INSTANT = 8  # written with a duration, which means nothing
    UNKNOWN = 9


class Label(NamedTuple):
    """The kind, name and category that many events share."""

    kind: EventKind
    name: str
    category: str


class EventDetail(NamedTuple):
    """Arguments that many events share. Lists are still JSON, and parsed when they are needed."""

    dims: bytes = b""
    types: bytes = b""
    values: bytes = b""
    stack: str = ""
    collective: str = ""
    group: str = ""
    elements: int | None = None
    dtype: str = ""


@dataclass
class Ranges:
    """Events that last, as columns. `label` and `thread` are places in the trace's lists."""

    start_ns: Ints
    end_ns: Ints
    label: Ids
    thread: Ids

    def where(self, mask: NDArray[np.bool_]) -> "Ranges":
        return Ranges(self.start_ns[mask], self.end_ns[mask], self.label[mask], self.thread[mask])


@dataclass
class HostEvents(Ranges):
    """Operators, annotations and calls of the device's runtime. An id of 0 is none."""

    detail: Ids
    external: Ids
    correlation: Ids
    sequence: Ids  # of autograd, plus one


@dataclass
class DeviceEvents(Ranges):
    """Kernels, copies and memsets. Their thread is a stream."""

    detail: Ids
    external: Ids
    correlation: Ids
    device: Ints
    size_bytes: Ints  # -1 if unknown


@dataclass
class Allocations:
    """The allocations and frees of memory that `profile_memory=True` records."""

    time_ns: Ints
    thread: Ids
    device: Ints  # -1 is the host
    change_bytes: Ints
    address: Ints
    allocated_bytes: Ints  # -1 if unknown
    reserved_bytes: Ints


@dataclass
class TraceColumns:
    """All that is read from one trace file."""

    file: str
    events: int
    rank: int | None
    world_size: int | None
    base_ns: int
    device_names: dict[int, str]
    labels: list[Label]
    threads: list[tuple[str, str]]  # pid and tid
    details: list[EventDetail]
    host: HostEvents
    frames: Ranges  # Python calls
    work: DeviceEvents
    allocations: Allocations
    failed_allocations: int
    unread: Counter[str]  # events by category
    damage: Damage
