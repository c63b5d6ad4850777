"""The records that a run folder holds.

New fields go last and have defaults, so that old files still open.
"""

from typing import Annotated, Final, Literal, get_args

from msgspec import Meta, Struct

from stepwatch.store import memory_records, model_records
from stepwatch.store.numbers import Count, Finite, Real, Whole

FORMAT_VERSION: Final = 2
SANITY_CHECK: Final = "sanity_check"  # the name of that stage

# The system counts CPU time in hundredths of a second, so a briefer interval gives no rate.
MIN_RATE_INTERVAL_NS: Final = 250_000_000

Outcome = Literal["complete", "interrupted", "failed"]
Trigger = Literal["schedule", "block", "operators", "request", "slowdown"]


class ProcessId(Struct, frozen=True):
    """What tells one process from every other, across hosts, containers and reuse of pids."""

    host: str
    namespace: int  # containers on one host reuse pids
    pid: Whole
    created_at: Real


class LaunchEnd(Struct, frozen=True):
    """When and how a launch ended."""

    at: Real
    outcome: Outcome
    exit_code: Whole | None = None  # negative for a signal
    is_kept_elsewhere: bool = False  # since the folder took no more writes
    oom_kills: memory_records.OomKills | None = None  # unless it ended well


class WindowSettings(Struct, frozen=True):
    """When operator windows are captured, what they record, and their limits."""

    schedule: dict[str, int] | None = None
    operators: str | None = None  # "window" for one that we choose, or "block"
    activities: list[str] | None = None
    record_shapes: bool | None = None  # None is on, except under a schedule
    profile_memory: bool = False
    with_stack: bool = False
    emit_nvtx: bool = False
    capture_on_slowdown: bool = False
    peak_flops: float | None = None
    max_window_steps: int = 200
    max_window_s: float = 60.0
    max_window_mb: float = 200.0
    keep_windows: int = 10


class Settings(Struct, frozen=True):
    """What the user asked to have recorded."""

    sample_rate: float | None = None  # None adapts to the run, and 0 is off
    functions: list[str] = []  # the spans to profile exactly
    windows: WindowSettings = WindowSettings()
    census: bool = True


class Launch(Struct, frozen=True):
    """One `stepwatch run` command or `profile()` block. Stored as JSON, for people to read."""

    format: int
    started_at: Real
    command: list[str]
    directory: str
    owner: ProcessId
    versions: dict[str, str]
    git_commit: str | None
    environment: dict[str, str]
    in_process: bool
    end: LaunchEnd | None = None
    settings: Settings = Settings()
    job: str = ""  # launches with the same one share a folder
    is_in_place: bool = False  # the owner became the command, and is not its parent


class Process(Struct, frozen=True):
    """The first record of a rank file. It is repeated if the rank becomes known later."""

    id: ProcessId
    parent_pid: Whole
    rank: Count
    started_at: Real
    started_ns: Whole
    core: str
    versions: dict[str, str]
    world_size: Count = 1
    attempt: Count = 0


class Rows(Struct, frozen=True, array_like=True):
    """A thread's rows from index `first` on. They replace any earlier ones from there."""

    thread: Whole
    first: Annotated[int, Meta(ge=0, le=2**40)]
    packed: bytes


class SpanTotals(Struct, array_like=True):
    """The calls of one span, added up, with a histogram of their durations."""

    name: str
    calls: Whole
    total_ns: Whole
    self_ns: Whole
    max_ns: Whole
    buckets: dict[Annotated[int, Meta(ge=0, lt=1024)], Whole]

    def add(self, other: "SpanTotals") -> None:
        self.calls += other.calls
        self.total_ns += other.total_ns
        self.self_ns += other.self_ns
        self.max_ns = max(self.max_ns, other.max_ns)
        for bucket, calls in other.buckets.items():
            self.buckets[bucket] = self.buckets.get(bucket, 0) + calls


class Spans(Struct, frozen=True, array_like=True):
    """The spans that closed since the previous such record."""

    time_ns: Whole
    totals: list[SpanTotals]


class DeviceRows(Struct, frozen=True, array_like=True):
    """Timed steps as totals by phase. They are still read, but `DeviceSlices` are written."""

    thread: Whole
    steps_seen: Whole  # so far, timed or not
    packed: bytes


class ResourceReading(Struct, frozen=True, array_like=True):
    """A process's use of CPU, memory, disk and device.

    Memory and workers are peaks since the previous record. The rest are totals so far.
    """

    time_ns: Whole
    cpu_s: Real
    worker_cpu_s: Real
    memory_bytes: Whole
    worker_memory_bytes: Whole  # their own pages where `total_bytes` is given, and else resident
    workers: Whole
    read_bytes: Whole | None = None
    device_memory_bytes: Whole | None = None
    device_reserved_bytes: Whole | None = None
    allocator_retries: Whole | None = None
    device_utilization_total: Real = 0.0  # of readings from 0 to 1
    device_utilization_samples: Whole = 0
    cores: Real | None = None  # that the process may use
    free_memory_bytes: Whole | None = None
    thread_cpu_s: Real | None = None  # of the training thread
    thread_queued_s: Real | None = None  # its time waiting for a core
    device_is_shared: bool = False  # another process was working on it
    reference_ns: Whole | None = None  # what a fixed piece of work took at `time_ns`
    limit: memory_records.MemoryLimit | None = None  # on the host, at `time_ns`
    total_bytes: Whole | None = None  # with the workers' own pages and shared memory, each once
    shared_bytes: Whole = 0  # in /dev/shm
    worker_copied_bytes: Whole = 0  # of their own pages: copies of the parent's
    high_water_bytes: Whole = 0  # of this process, between readings too

    def cores_since(self, earlier: "ResourceReading", total: str = "cpu_s") -> float | None:
        """How fast one of the totals of CPU time grew, unless the readings are too close to say."""
        if (interval_ns := self.time_ns - earlier.time_ns) < MIN_RATE_INTERVAL_NS:
            return None
        return float(getattr(self, total) - getattr(earlier, total)) * 1e9 / interval_ns

    def utilization_since(self, earlier: "ResourceReading") -> float | None:
        """The mean of the driver's readings of the device in between, if there were any."""
        readings = self.device_utilization_samples - earlier.device_utilization_samples
        total = self.device_utilization_total - earlier.device_utilization_total
        return total / readings if readings > 0 else None


class Note(Struct, frozen=True, array_like=True):
    """A sentence for the notes of the report."""

    text: str


class Signal(Struct, frozen=True, array_like=True):
    """A signal that asked the process to end."""

    number: Whole


class End(Struct, frozen=True, array_like=True):
    """The last record of a process, with how it ended."""

    time_ns: Whole
    outcome: Outcome


class Function(Struct, frozen=True, array_like=True):
    """A Python function that a stack passes through."""

    name: str
    qualified_name: str
    file: str
    line: Whole
    package: str  # empty for the user's own code
    traits: Whole


class Stacks(Struct, frozen=True, array_like=True):
    """Additions to the three tables that samples point into."""

    functions: list[Function]
    nodes: bytes
    names: list[str]


class SampleRows(Struct, frozen=True, array_like=True):
    """More stack samples, packed as `store.samples` describes."""

    packed: bytes


class LoaderSettings(Struct, frozen=True, array_like=True):
    """How a DataLoader is set up."""

    dataset: str  # its class
    is_iterable: bool
    workers: Whole
    prefetch_factor: Whole
    pin_memory: bool
    is_persistent: bool


class LoaderPass(Struct, frozen=True, array_like=True):
    """The start of a pass over a DataLoader.

    Each one that starts workers is recorded, and so are the first few others with the same
    settings.
    """

    time_ns: Whole
    settings: LoaderSettings
    new_worker_pids: list[int]
    torch_threads: Whole


class WorkerTotals(Struct, frozen=True, array_like=True):
    """A loader worker's time in making batches, so far."""

    started_ns: Whole
    first_fetch_ns: Whole | None
    batches: Whole
    busy_ns: Whole
    cpu_ns: Whole
    is_start_sampled: bool = True
    between_cpu_ns: Whole | None = None  # from each fetch to the next, which goes into sending


class OptimizerSettings(Struct, frozen=True, array_like=True):
    """An optimizer's class, its options, and the size of what it updates."""

    name: str
    tensors: Whole
    elements: Whole
    largest: Whole  # tensor's elements
    groups: Whole
    on_device: bool
    options: dict[str, bool | None]  # "fused" and "foreach", if it has them
    torch_threads: Whole


class Compile(Struct, array_like=True):
    """One stage of one compilation by `torch.compile`."""

    start_ns: Whole
    end_ns: Whole
    compile_id: str  # Dynamo's: the frame's number, and how often it was compiled before
    is_tracing: bool  # as opposed to a later stage, such as compiling the backward pass
    failed_guard: str = ""
    function: str = ""
    file: str = ""
    line: Whole = 0


class Saver(Struct, frozen=True, array_like=True):
    """The innermost of the user's own functions at a checkpoint, once for each line."""

    function: Function
    line: Whole


class FunctionProfile(Struct, frozen=True, array_like=True):
    """The file that holds a span's exact profile of function calls."""

    span: str
    file_name: str


class WindowRecord(Struct, frozen=True, array_like=True):
    """A change in an operator window's state: it is opened, closed and saved, or else missed.

    The times bound the steps that it slowed.
    """

    state: Literal["open", "closed", "saved", "missed"]
    trigger: Trigger
    since_ns: Whole | None
    until_ns: Whole | None
    count: Whole = 1
    first_step: Whole = 0
    steps: Whole = 0
    stall_ns: Whole = 0
    file_name: str = ""
    recorded_ns: tuple[Whole, Whole] | None = None  # from its first step's start to its last's end


class Stage(Struct, frozen=True, array_like=True):
    """From now on, the process is in this stage of a trainer's, or with no name, in none."""

    time_ns: Whole
    name: str = ""
    trainer: str = ""  # "lightning" or "transformers"


class Tokens(Struct, frozen=True, array_like=True):
    """The tokens in the training batches that were counted since the previous such record."""

    time_ns: Whole
    batches: Whole
    tokens: Whole


class Parallelism(Struct, frozen=True, array_like=True):
    """A scheme in which ranks differ by design, or their waiting can't be seen."""

    name: str


class ThreadStack(Struct, frozen=True, array_like=True):
    """One thread's stack in a process that has stalled."""

    name: str
    frames: list[tuple[Function, int]]  # with their lines, the outermost first


class Stall(Struct, frozen=True, array_like=True):
    """The loop has stood still for `idle_ns`, or with 0, has gone on again."""

    time_ns: Whole
    idle_ns: Whole
    phase: Whole | None = None  # None where native code held the GIL
    is_evaluating: bool = False
    has_moved: bool = False  # from line to line
    threads: list[ThreadStack] = []  # the training thread first


class Suspension(Struct, frozen=True, array_like=True):
    """The whole process did not run for at least `length_ns`, until `time_ns`."""

    time_ns: Whole
    length_ns: Whole


class Excerpt(Struct, frozen=True, array_like=True):
    """One of the first or the slowest rows, with its phases in the order that they came."""

    thread: Whole
    start_ns: Whole
    packed: bytes


class SpanCalls(Struct, frozen=True, array_like=True):
    """Single calls of spans: a process's first, and those in excerpts."""

    names: list[str]
    packed: bytes


class DeviceSlices(Struct, frozen=True, array_like=True):
    """More of the device's timeline, for the steps that were timed."""

    thread: Whole
    packed: bytes


class CollectiveCall(Struct, frozen=True, array_like=True):
    """One collective that the script called from Python."""

    number: Whole  # how many collectives came before it
    name: str  # of the process group's method
    function: Function | None  # the innermost of the user's own
    line: Whole


class Progress(Struct, frozen=True, array_like=True):
    """How far one of several ranks has got. A stall and the end come with its latest calls."""

    collectives: Whole | None  # on the default group. None where they can't be compared
    passes: Whole  # over a training loader, that have ended
    calls_from: Whole | None = None  # the number from which `calls` has all those made in Python
    calls: list[CollectiveCall] = []


class BatchContents(Struct, frozen=True, array_like=True):
    """What the first batch of a pass held, where the loader has no workers."""

    pass_ns: Whole  # the `time_ns` of its `LoaderPass`
    tensors: Whole
    size_bytes: Whole  # of tensors and numpy arrays


class EnvironmentSteps(Struct, frozen=True, array_like=True):
    """The calls of environments' `step` so far, and the transitions that those made."""

    time_ns: Whole
    calls: Whole
    steps: Whole
    # Of the environment that was stepped last before a model's first backward pass.
    chosen_calls: Whole = 0
    chosen_steps: Whole = 0


class ActingCalls(Struct, frozen=True, array_like=True):
    """A typical one of the first turns of acting and then stepping a known environment."""

    time_ns: Whole
    calls: Whole  # of the model, from the place that calls it last
    samples: Whole  # in that call's input, or 0 if that is not known
    environment_calls: Whole
    steps: Whole


class Generated(Struct, array_like=True):
    """The calls of `generate` that ended since the previous such record, added up."""

    time_ns: Whole
    calls: Whole = 0
    uncached_calls: Whole = 0
    sequences: Whole = 0
    prompt_tokens: Whole = 0  # with padding
    tokens: Whole = 0  # up to each sequence's end
    prefill_ns: Whole = 0
    decode_ns: Whole = 0
    waiting_ns: Whole = 0  # the part of decoding that a sequence spent finished, on average


class CallSite(Struct, array_like=True):
    """The calls of a model from one place, with the mean size of their input. 0 is unknown."""

    callers: list[tuple[str, Whole]]  # the user's files and lines, the outermost first
    has_gradients: bool
    takes_a_batch: bool  # as a loss function or a head does not, whose input has gradients
    calls: Whole = 0
    samples: Real = 0.0
    tokens: Real = 0.0
    takes_sequences: bool = False  # mostly, and not single tokens, as a decoder with a cache does


class ModelCalls(Struct, frozen=True, array_like=True):
    """What a loop with no loader has called so far. It replaces any with the same `since_ns`."""

    since_ns: Whole
    time_ns: Whole
    backwards: Whole
    sites: list[CallSite]
    backward_callers: list[tuple[str, Whole]]


class Statement(Struct, frozen=True, array_like=True):
    """Which variables a statement uses. Each is a number, and negative if it outlives the call."""

    line: Whole
    last_line: Whole
    reads: list[int]
    writes: list[int]
    receiver: int  # whose method it calls first, as `env` in `env.step(action)`, or 0
    is_conditional: bool  # it may be passed over in a turn of its innermost loop
    last_call: str  # the name of the call that it makes last, if that has one
    reads_values: bool  # as `.item()` does, which takes them out of torch
    calls_alone: Whole = 0  # whose results are dropped. Statements on one line count as one


class DataFlow(Struct, frozen=True, array_like=True):
    """The statements of one of the user's functions that lead to the model, and its loops."""

    file: str
    line: Whole
    name: str
    statements: list[Statement]
    loops: list[tuple[Whole, Whole]]  # their first and last lines


class Model(Struct, frozen=True, array_like=True):
    """An optimizer was built for weights that had none, or that have been set anew."""

    time_ns: Whole
    number: Whole
    parameters: Whole
    settings: dict[str, bool | int | Finite | str]  # the optimizer's


class ModelUpdates(Struct, frozen=True, array_like=True):
    """The first and the latest update of a `Model`."""

    number: Whole
    first_ns: Whole
    last_ns: Whole


Record = (
    Process
    | Rows
    | Spans
    | DeviceRows
    | ResourceReading
    | Note
    | Signal
    | End
    | Stacks
    | SampleRows
    | LoaderPass
    | WorkerTotals
    | OptimizerSettings
    | Compile
    | FunctionProfile
    | Saver
    | WindowRecord
    | Stage
    | Tokens
    | Parallelism
    | Stall
    | Excerpt
    | SpanCalls
    | Suspension
    | DeviceSlices
    | Progress
    | BatchContents
    | EnvironmentSteps
    | Generated
    | ModelCalls
    | DataFlow
    | Model
    | ModelUpdates
    | ActingCalls
    | model_records.Census
    | model_records.Switches
    | model_records.Padding
    | model_records.GraphBreak
    | model_records.PiledHooks
    | model_records.UnusedGraph
    | model_records.Denormals
    | model_records.WeightsChanged
    | memory_records.MemoryLevel
    | memory_records.HolderSearch
    | memory_records.DatasetObjects
    | memory_records.MemoryUse
    | memory_records.FatalError
)

# A frame's kind is its type's index here.
RECORD_TYPES: Final[tuple[type[Record], ...]] = get_args(Record)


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
