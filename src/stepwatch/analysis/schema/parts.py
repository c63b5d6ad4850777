"""Parts of a report. Field names are the JSON keys; times are seconds and shares are 0 to 1."""

from typing import Final, Literal

from msgspec import Struct

Status = Literal["running", "complete", "interrupted", "failed", "killed"]
Bound = Literal["device", "host", "data", "communication"]

WAITING: Final = "waiting for the GPU"  # the row that stands beside the host's phases


class Steps(Struct, frozen=True):
    """The counts and times of one rank's steps, averaged over ranks. Typical figures leave out the
    warm-up.
    """

    count: int | float
    updates: int | float
    median_s: float | None
    p95_s: float | None
    warmup_count: int | float
    warmup_s: float
    window_count: int | float  # that operator windows slowed
    samples_per_s: float | None
    tokens_per_s: float | None
    validation_batches: int | float
    p99_s: float | None = None
    are_requests: bool = False  # calls of the model with no loader, whose times are latencies


class Phase(Struct, frozen=True):
    """The loop's time in one phase, on the host and on the device."""

    total_s: float
    share: float
    device_s: float | None
    device_idle_s: float | None  # a lower bound
    device_busy_s: float | None = None  # with a kernel running
    device_wait_s: float | None = None  # of `total_s`: the host's waiting for the device


class SpanSummary(Struct, frozen=True):
    """One span's times, summed over threads and processes. Percentiles are within 3.2%."""

    name: str
    calls: int
    total_s: float
    self_s: float
    max_s: float
    median_s: float
    p95_s: float
    p99_s: float
    device_wait_s: float | None = None  # of `self_s`

    @property
    def host_s(self) -> float:
        return self.self_s - (self.device_wait_s or 0)


class Resources(Struct, frozen=True):
    """What one rank used: rates are averaged over ranks, and memory is the highest rank's peak."""

    cpu_cores: float | None
    worker_cpu_cores: float | None
    memory_bytes: int
    worker_memory_bytes: int
    workers: int
    read_bytes: int | None
    device_memory_bytes: int | None
    device_reserved_bytes: int | None
    allocator_retries: int | None
    device_utilization: float | None
    shared_memory_bytes: int = 0
    total_memory_bytes: int | None = None  # with the workers' own pages and shared memory


class MemorySummary(Struct, frozen=True):
    """Where the memory goes that holds the weights. The parts are not all largest at once."""

    on: Literal["device", "host"]
    peak_bytes: int
    peak_phase: str | None
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int | None
    activation_bytes: int | None
    other_bytes: int  # at the peak
    slack_bytes: int | None  # that the allocator holds free: beside a device's peak, in the host's
    limit: str | None
    limit_bytes: int | None
    batch_size: int | None
    batch_times: float | None  # by about which the batch could grow
    largest_batch: int | None


class RunInfo(Struct, frozen=True):
    """Where, when and with what a run was recorded."""

    path: str
    command: list[str]
    host: str
    started_at: float
    git_commit: str | None
    versions: dict[str, str]
    environment: dict[str, str]
    exit_code: int | None
    core: str | None


class Where(Struct, frozen=True):
    """A line of source code, with its function."""

    function: str
    file: str
    line: int


class Failure(Struct, frozen=True):
    """What ended a run. Among ranks, it is that of the first to fail."""

    type: str  # the exception's class, or a signal's name
    message: str
    rank: int | None
    step: int | None  # None before the loop
    phase: str | None
    where: Where | None  # the user's innermost line


class Scaled(Struct, frozen=True):
    """A new value that is a multiple of the script's own, which was not recorded."""

    times: int | float


SettingValue = bool | int | float | str | Scaled | None


class FindingAction(Struct, frozen=True):
    """One change that a finding's advice asks for."""

    setting: str  # an option's name, or "code" or "manual" with the words in `value`
    current: SettingValue  # None if it is not set, or was not recorded
    value: SettingValue
    where: Where | None
    changes_results: bool  # whether it can, beyond rounding and the order of random numbers
    saving_share: float | None


class Finding(Struct, frozen=True):
    """One cause of lost time, or one threat to the run, with what to do about it."""

    kind: str
    rank: int | None
    where: Where | None
    saving_share: float | None
    advice_saving_share: float | None
    evidence: str
    advice: str
    is_upper_bound: bool = False  # said of `saving_share`
    actions: list[FindingAction] = []  # that `advice` puts into words
    holder: str | None = None  # the variable or attribute that keeps memory
    since_step: int | None = None  # from about which memory grows

    def __hash__(self) -> int:
        """msgspec's own would fail on the list."""
        return hash((self.kind, self.rank, self.where, self.evidence))


class Training(Struct, frozen=True):
    """One model, or a few that are trained together, of those that a run trains in turn."""

    steps: int
    median_s: float | None
    loop_s: float
    parameters: int | None  # that its optimizers update
    p95_s: float | None
    samples_per_s: float | None
    setup_s: float | None  # since the training before it
    settings: dict[str, bool | int | float | str]
    findings: list[Finding]  # with shares of its own loop


class ModuleShare(Struct, frozen=True):
    """One module's own time in both passes, without that of the modules that it calls."""

    path: str
    type: str
    share: float  # of a step


class ModelSummary(Struct, frozen=True):
    """What the census of one step found, on one rank."""

    parameters: int
    trainable_parameters: int
    flops_per_step: float | None  # of products, convolutions and attention, in both passes
    flops_per_s: float | None
    utilization: float | None  # of `peak_flops`
    modules: list[ModuleShare]  # the largest first
    peak_flops: float | None  # as given, or by the card's data sheet for the types in use
    shares_are_estimates: bool  # from shapes, as on a GPU


class Environment(Struct, frozen=True):
    """How fast one rank steps its environments."""

    steps: int | None  # transitions. Not counted in a hand-written environment
    steps_per_s: float | None  # of the loop's time. In a hand-written one, the model's actions
    at_once: float | None  # environments in one call
    fill_s: float  # from the start of the loop to the first update


class Generation(Struct, frozen=True):
    """What one rank generates. Of a hand-written decoder, only the rate and the cache are known."""

    tokens_per_s: float | None  # of the time spent generating
    at_once: float | None  # sequences in one call
    uses_cache: bool
    calls: int | None = None
    tokens: int | None = None  # up to each sequence's end
    prompt_tokens: int | None = None  # with padding
    prefill_s: float | None = None
    decode_s: float | None = None
    waiting_s: float | None = None  # of decoding, for which a sequence had finished, on average


class HotFunction(Struct, frozen=True):
    """The user's innermost function, or a library's where that has the time. From samples."""

    phase: str
    function: str
    file: str
    line: int  # its hottest
    total_s: float
    share: float  # of the loop
    blocked_share: float | None  # of its own time
    call: str | None = None  # the one that it spends most in, such as "DataFrame.iloc"
    call_share: float | None = None  # of its own time
    inner_call: str | None = None  # further into that library, the function with most of the call


class HotLine(Struct, frozen=True):
    """One line of a `HotFunction`."""

    phase: str
    function: str
    file: str
    line: int
    total_s: float
    share: float  # of the loop
    call: str | None = None
    call_share: float | None = None
    inner_call: str | None = None


class WorkerFunction(Struct, frozen=True):
    """A function that the loader's workers spend time in. From samples."""

    function: str
    file: str
    line: int  # its hottest
    share: float  # of the loader workers' time at work
    blocked_share: float | None
    call: str | None = None
    call_share: float | None = None
    inner_call: str | None = None


class WorkerLine(Struct, frozen=True):
    """One line of a `WorkerFunction`."""

    function: str
    file: str
    line: int
    share: float  # of the loader workers' time at work
    call: str | None = None
    call_share: float | None = None
    inner_call: str | None = None


class ProfileFile(Struct, frozen=True):
    """The file with one span's cProfile statistics, on one rank."""

    span: str
    rank: int
    path: str
