from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from typing_extensions import Self

from stepwatch.record.spans.span import Span

_Result = TypeVar("_Result")

span_cache: dict[str, Any]
own_threads: set[int]  # their idents
tags: object  # `thread_tags` for the C sampler, which the twin has no use for

class SpanBase:
    """Totals for one name. Calls nest per thread, and a recursive call adds to the total once."""

    def __new__(cls, name: str, /) -> Self: ...
    @property
    def name(self) -> str: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

class Probe:
    """Calls `function`, between the events `code` and `code + 1`.

    It has the function's attributes and class, equals it, and is pickled and copied as it.
    It does not bind as a method.

    Calls inside another with the same code are not logged. The second event's detail is -1 after
    an exception. With `fetches`, the first's is the id of the first argument, and the second's
    describes the batch (see events.py). A call whose `keyword` is False logs `code_if_false`.
    """

    def __new__(
        cls,
        function: Callable[..., Any],
        code: int,
        fetches: bool = False,
        keyword: str = ...,
        code_if_false: int = 0,
    ) -> Self: ...
    @property
    def __wrapped__(self) -> Callable[..., Any]: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

class MethodProbe(Probe):
    """Binds as a function does. Dynamo would call it without `self`, and so must not meet it."""

class EnvironmentProbe(MethodProbe):
    """Logs no call inside another of its kind. With `fetches`, it counts the transitions."""

class ModelProbe(Probe):
    """For `__call__`. It logs `code` and calls `on_model_call`, unless another probe is running.

    Only a call of the instance passes it: the attribute is the function itself. The twin has none.
    """

class BlockProbe(Probe):
    """For `__enter__`. It adds 1 to the next `ModelProbe`'s detail. The twin has none."""

@overload
def span(name: str, *, sync: bool = False) -> Span:
    """Return the span in `span_cache`, or else what the `make_span` hook gives."""

@overload
def span(name: Callable[..., Any], *, sync: bool = False) -> Callable[..., Any]: ...
def drain_spans() -> list[tuple[str, int, int, int, int, dict[int, int]]]:
    """Take each used span's name, calls, total, self time, maximum and calls by bucket."""

def span_names() -> dict[int, str]:
    """By their ids, for the C sampler: the spans that are open, or closed since the last drain."""

def drain_calls(shortest_ns: int, /) -> list[tuple[int, int, int, str]]:
    """Take single calls of spans, in the order that they ended: start, end, thread and name.

    From now on only those of at least `shortest_ns` are kept, and never more than 16,384.
    """

def mark(code: int, detail: int = 0, /) -> None: ...
def mark_for(thread: int, code: int, detail: int, /) -> None:
    """For a thread that waits for this one. It counts towards no step."""

def drain_events() -> tuple[bytes, int]:
    """Take the packed events, and the count of those that did not fit."""

def all_concern(thread: int, events: bytes, /) -> bool:
    """Whether each event is this thread's, or one for all threads."""

def find_runs(events: bytes, max_period: int, min_repeats: int, /) -> list[tuple[int, int, int]]:
    """Stretches in which events repeat but for their times: the first's index, period and repeats.

    It may miss the start of one, or a short one.
    """

def repeat_rows(
    events: bytes, first: int, count: int, phases: bytes, lags: bytes, row: bytes, width: int, /
) -> bytes:
    """A row for each of `count` steps, from the event with the index `first`.

    The time before each event of a step goes to its one of the `phases`, its lag in rows later.
    `row` gives the first start, and what follows the `width` phases in every row.
    """

def longest_rows(
    rows: bytes, row_size: int, end_ns: int, first: int, skipped: int, count: int, /
) -> list[tuple[int, int]]:
    """The index and length of the longest rows from `first`, the earlier of two equal ones first.

    Rows with one of the `skipped` flags don't count. The last one ends at `end_ns`.
    """

def before_optimizer(
    optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any], /
) -> Any: ...
def after_optimizer(
    optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any], /
) -> None: ...
def on_gc(stage: str, info: dict[str, int], /) -> None: ...
def on_dropped(code: int, detail: int, reference: object, /) -> None:
    """Mark an event from a weak reference's callback, where Python would discard an exception."""

def run_as_own(work: Callable[[], object], /) -> None:
    """As a thread of ours, on which no collection starts.

    While one is at work, a collection that is due starts at the script's next event.
    """

def idle(wait: Callable[..., _Result], args: tuple[Any, ...], /) -> _Result:
    """This thread is not at work during the call, which must allocate no container."""

def with_usual_thresholds(
    function: Callable[..., _Result], args: tuple[Any, ...], /
) -> _Result: ...
def collect_soon() -> None:
    """If another of our threads is at work too, have the main thread start a due collection."""

def is_any_at_work() -> bool: ...
def forget_own_threads() -> None:
    """Those that are left no longer hold collections off."""

def now_ns() -> int: ...
def set_hook(
    name: Literal[
        "make_span",  # (*args, **kwargs) of a span() call that the cache can't answer
        "on_wake",  # () at the first span or event after start()
        "on_full",  # () before an event is added to a full log
        "on_edge",  # (code, time_ns, detail) after each event that watch_edges() selects
        "grad_enabled",  # () -> bool, after each fetch
        "wrap_closure",  # (args, kwargs) of an optimizer step that has arguments
        "clock",  # () -> ns, for tests
        "on_step",  # () where the rules or the alarm say so
        "on_span",  # (span, whether it begins)
        "soon",  # () after call_soon()
        "tensor_type",  # whose instances' shapes are read directly, unless:
        "in_function_mode",  # () -> bool
        "look_into",  # (value) for any other part of a batch; see batches.py
        "on_batch",  # (batch) after each fetch
        "on_backward",  # () before each backward pass that accumulates gradients
        "on_model_call",  # (args[, kwargs]) from a ModelProbe
        "array_type",  # whose instances are rewards of several environments
    ],
    hook: Callable[..., Any] | None,
    /,
) -> None: ...
def be_patient(patience_ns: int, /) -> None:
    """Let `make_way` hold up this thread for that long from now. With 0, it holds up none."""

def make_way() -> bool:
    """Call between small pieces of work. The patient thread pauses if another waits for the GIL,
    unless pauses have cost that thread more than they saved it. Return whether it paused.

    Where backward passes are long, a pause outside one lasts until the next.
    """

def set_codes(optimizer: int, gc: int, backward: int, /) -> None: ...
def watch_edges(code_bits: int, /) -> None: ...
def ignore_until_awake(code_bits: int, /) -> None:
    """These events do not wake it, and are dropped before that. `start()` undoes this."""

def set_rules(table: bytes, /) -> None:
    """Count steps by these packed rules, whose form counter.py gives."""

def get_counts() -> tuple[int, int, int, int, int, int]:
    """The counts that the rules add to, then the steps that were paid, then those unfinished."""

def set_alarm(at: int | None, /) -> None:
    """Call `on_step` at each step's end, from when the first two counts add up to `at`."""

def call_soon() -> bool:
    """Have the main thread call `soon` between two instructions. The twin can't, and says so."""

def skip_measuring(iterator_id: int, full_batches: int = ..., /) -> None:
    """Log size 0 for this iterator's full batches after its first. 0 stands for no iterator.

    Reading a shape costs a microsecond or more. Only the latest call counts.
    """

def get_environment_counts() -> tuple[int, int, int, int]:
    """The calls and the transitions since `start()`: of all environments, and of the chosen."""

def choose_environment() -> None:
    """Choose the one that was stepped last, with its steps since another's."""

def thread_number() -> int: ...
def thread_tags() -> dict[int, tuple[int, str | None]]:
    """By the ident of each thread that has logged anything: its number and innermost open span."""

def start() -> None:
    """Forget all that was recorded or open, and record."""

def stop() -> None:
    """Stop recording. Spans that are still open end now."""

def is_recording() -> bool: ...
def is_awake() -> bool:
    """Whether it records, and has had a span or an event."""
