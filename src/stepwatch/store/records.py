"""What a run folder holds. New fields go last and have defaults, so that old files still open."""

from typing import Final, Literal

from msgspec import Struct

FORMAT_VERSION: Final = 1

Outcome = Literal["complete", "interrupted", "failed"]


class ProcessId(Struct, frozen=True):
    host: str
    namespace: int  # containers on one host reuse pids
    pid: int
    created_at: float


class LaunchEnd(Struct, frozen=True):
    at: float
    outcome: Outcome
    exit_code: int | None = None  # negative for a signal


class Launch(Struct, frozen=True):
    """One `stepwatch run` command or `profile()` block. Stored as JSON, for people to read."""

    format: int
    started_at: float
    command: list[str]
    directory: str
    owner: ProcessId
    versions: dict[str, str]
    git_commit: str | None
    environment: dict[str, str]
    in_process: bool
    end: LaunchEnd | None = None


class Process(Struct, frozen=True):
    """Opens a rank file. It is repeated if the rank becomes known later."""

    id: ProcessId
    parent_pid: int
    rank: int
    started_at: float
    started_ns: int
    core: str
    versions: dict[str, str]


class Rows(Struct, frozen=True, array_like=True):
    """A thread's rows from index `first` on. They replace any earlier ones from there."""

    thread: int
    first: int
    packed: bytes


class SpanTotals(Struct, array_like=True):
    name: str
    calls: int
    total_ns: int
    self_ns: int
    max_ns: int
    buckets: dict[int, int]

    def add(self, other: "SpanTotals") -> None:
        self.calls += other.calls
        self.total_ns += other.total_ns
        self.self_ns += other.self_ns
        self.max_ns = max(self.max_ns, other.max_ns)
        for bucket, calls in other.buckets.items():
            self.buckets[bucket] = self.buckets.get(bucket, 0) + calls


class Spans(Struct, frozen=True, array_like=True):
    """The spans that closed since the previous such record."""

    time_ns: int
    totals: list[SpanTotals]


class DeviceRows(Struct, frozen=True, array_like=True):
    thread: int
    steps_seen: int  # so far, timed or not
    packed: bytes


class Resources(Struct, frozen=True, array_like=True):
    """Memory and workers are peaks since the previous record. The rest are totals so far."""

    time_ns: int
    cpu_s: float
    worker_cpu_s: float
    memory_bytes: int
    worker_memory_bytes: int
    workers: int
    read_bytes: int | None = None
    device_memory_bytes: int | None = None
    device_reserved_bytes: int | None = None
    allocator_retries: int | None = None
    device_utilization_total: float = 0.0  # of readings from 0 to 1
    device_utilization_samples: int = 0


class Note(Struct, frozen=True, array_like=True):
    text: str


class Signal(Struct, frozen=True, array_like=True):
    number: int


class End(Struct, frozen=True, array_like=True):
    time_ns: int
    outcome: Outcome


Record = Process | Rows | Spans | DeviceRows | Resources | Note | Signal | End

# A frame's kind is its type's index here.
RECORD_TYPES: Final = (Process, Rows, Spans, DeviceRows, Resources, Note, Signal, End)


def add_spans(into: dict[str, SpanTotals], totals: list[SpanTotals]) -> None:
    for span in totals:
        if span.name not in into:
            into[span.name] = SpanTotals(span.name, 0, 0, 0, 0, {})
        into[span.name].add(span)


def bucket_middle_ns(bucket: int) -> float:
    """The duration that a bucket of `SpanTotals.buckets` stands for: 16 per power of two."""
    shift = max(0, (bucket >> 4) - 1)
    return ((bucket - (shift << 4)) << shift) + ((1 << shift) - 1) / 2


def storable(text: str) -> str:
    """Spell out lone surrogates, which file names can hold and UTF-8 can't."""
    return text.encode("utf-8", "backslashreplace").decode()
