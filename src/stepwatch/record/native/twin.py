"""The C core in Python, for machines with no compiler. _core.pyi documents both."""

import contextlib
import itertools
import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable
from types import MethodType
from typing import Any

from stepwatch.record.native import collections_twin as _collections
from stepwatch.record.native import columns_twin as _columns
from stepwatch.record.native import counter_twin as _counter
from stepwatch.record.native import environments_twin as _environments
from stepwatch.record.native.counter import Do
from stepwatch.record.native.events import ALL_THREADS, BATCH_NO_GRAD, END_OF, EVENT, RAISED
from stepwatch.record.native.uncompiled import uncompiled, uncompiled_wrapper
from stepwatch.system.unpatched import thread as _threading
from stepwatch.system.unpatched import time

_BUCKETS = 768
_LOG_FULL, _MAX_CALLS = 65536, 16384
_LOG_LIMIT = 4 * _LOG_FULL
_BATCH_DEPTH = 3
_BATCH_BREADTH = 8
_IN_ENVIRONMENT = 1 << 63

span_cache: dict[str, Any] = {}

own_threads, forget_own_threads = _collections.own_threads, _collections.forget_own_threads
is_any_at_work = _collections.is_any_at_work
all_concern, find_runs = _columns.all_concern, _columns.find_runs
repeat_rows, longest_rows = _columns.repeat_rows, _columns.longest_rows
run_as_own, idle = _collections.run_as_own, _collections.idle
with_usual_thresholds, collect_soon = _collections.with_usual_thresholds, _collections.collect_soon
choose_environment = _environments.choose_environment
get_environment_counts = _environments.get_environment_counts
set_rules, get_counts, set_alarm = _counter.set_rules, _counter.get_counts, _counter.set_alarm

_hooks: dict[str, Any] = dict.fromkeys(
    ("make_span", "on_wake", "on_full", "on_edge", "grad_enabled", "wrap_closure", "clock")
) | dict.fromkeys(("on_step", "on_span", "soon", "tensor_type", "in_function_mode", "look_into"))
_hooks |= dict.fromkeys(("on_batch", "on_backward", "on_model_call", "array_type"))
_backward_code = -1
_now: Callable[[], int] = time.perf_counter_ns
_recording = _awake = False
_edge_codes = _ignored_codes = _optimizer_code = _gc_code = _lost_events = _shortest_call_ns = 0
_unmeasured = 0, itertools.count(), 0
_log: deque[bytes] = deque()
_calls: deque[tuple[int, int, int, str]] = deque()
_totals: dict["SpanBase", list[Any]] = {}
# Re-entrant, since a signal handler or finalizer can close a span while we close another.
_totals_lock = _threading.RLock()


class _Thread:
    """What the core keeps for each thread that has logged anything."""

    def __init__(self) -> None:
        self.number = next(_thread_numbers)
        self.ident = _threading.get_ident()
        self.inside, self.counter = 0, _counter.ThreadCounter()
        self.in_edge_hook = False
        self.changed_ns = 0
        self.stack: list[list[Any]] = []  # span, start_ns, self_ns, is_outermost
        self.open: dict[SpanBase, int] = {}

    def charge(self, time_ns: int) -> None:
        if self.stack:
            self.stack[-1][2] += time_ns - self.changed_ns
        self.changed_ns = time_ns

    def close(self, at: int, time_ns: int) -> None:
        self.charge(time_ns)
        closed, start_ns, self_ns, is_outermost = self.stack.pop(at)
        if is_outermost:
            del self.open[closed]
        else:
            self.open[closed] -= 1
        ns = time_ns - start_ns
        if ns >= _shortest_call_ns and len(_calls) < _MAX_CALLS:
            _calls.append((start_ns, time_ns, self.number, closed.name))
        shift = max(0, ns.bit_length() - 5)
        bucket = min((shift << 4) + (ns >> shift), _BUCKETS - 1)
        with _totals_lock:
            totals = _totals.setdefault(closed, [closed.name, 0, 0, 0, 0, {}])
            totals[1] += 1
            totals[2] += ns if is_outermost else 0
            totals[3] += self_ns
            totals[4] = max(totals[4], ns)
            totals[5][bucket] = totals[5].get(bucket, 0) + 1


_thread_numbers = itertools.count()
_threads: weakref.WeakSet[_Thread] = weakref.WeakSet()
_local = _threading._local()


@uncompiled
def _this_thread() -> _Thread:
    thread: _Thread | None = getattr(_local, "thread", None)
    if thread is None:
        thread = _local.__dict__.setdefault("thread", _Thread())
        _threads.add(thread)
    return thread


def _call_hook(name: str, *args: Any) -> Any:
    hook = _hooks[name]
    return hook(*args) if hook else None


def _wake() -> None:
    global _awake
    if not _awake:
        _awake = True
        _call_hook("on_wake")


class SpanBase:
    """Totals for one name. Calls nest per thread, and a recursive call adds to the total once."""

    __slots__ = ("name",)
    name: str

    def __new__(cls, name: str, /) -> "SpanBase":
        self = super().__new__(cls)
        self.name = name
        return self

    @uncompiled
    def __enter__(self) -> "SpanBase":
        if _recording:
            _wake()
            if _hooks["on_span"]:
                _call_hook("on_span", self, True)
            thread = _this_thread()
            depth = thread.open[self] = thread.open.get(self, 0) + 1
            time_ns = _now()
            thread.charge(time_ns)
            thread.stack.append([self, time_ns, 0, depth == 1])
        return self

    @uncompiled
    def __exit__(self, *exception: object) -> None:
        if _recording:
            time_ns, thread = _now(), _this_thread()
            if self not in thread.open:  # a generator can take its span along to another thread
                thread = next((each for each in _all_threads() if self in each.open), thread)
            for at in reversed(range(len(thread.stack))):
                if thread.stack[at][0] is self:
                    thread.close(at, time_ns)
                    break
            if _hooks["on_span"]:
                _call_hook("on_span", self, False)


@uncompiled
def span(*args: Any, **kwargs: Any) -> Any:
    """Time a block (`with span(name):`) or a function (`@span(name)`).

    With `sync=True`, wait for the device at both ends.
    """
    if len(args) == 1 and not kwargs and type(args[0]) is str and args[0] in span_cache:
        return span_cache[args[0]]
    return _hooks["make_span"](*args, **kwargs)


def drain_spans() -> list[tuple[Any, ...]]:
    global _totals
    with _totals_lock:
        taken, _totals = _totals, {}
    return [tuple(totals) for totals in taken.values()]


def drain_calls(shortest_ns: int, /) -> list[tuple[int, int, int, str]]:
    global _shortest_call_ns
    _shortest_call_ns = shortest_ns
    return [_calls.popleft() for _ in range(len(_calls))]


def _append_event(thread: _Thread, number: int, code: int, detail: int) -> None:
    global _lost_events
    if len(_log) >= _LOG_LIMIT:
        _lost_events += 1
        return
    time_ns = _now()
    _log.append(EVENT.pack(time_ns, detail, code, number))
    if _edge_codes >> code & 1 and not thread.in_edge_hook:
        thread.in_edge_hook = True
        try:
            _call_hook("on_edge", code, time_ns, detail)
        finally:
            thread.in_edge_hook = False


@uncompiled
def mark_for(thread: int, code: int, detail: int, /) -> None:
    if _recording:
        _append_event(_this_thread(), thread, code, detail)


@uncompiled
def mark(code: int, detail: int = 0, /) -> None:
    if _recording and (_awake or not _ignored_codes >> code & 1):
        _collections.collect_if_due()
        _wake()
        if len(_log) >= _LOG_FULL:
            _call_hook("on_full")
        thread = _this_thread()
        ring = thread.counter.count_event(code, detail)
        if ring == Do.RING | Do.RING_EARLY:
            _call_hook("on_step")
        _append_event(thread, thread.number, code, detail)
        if ring == Do.RING:
            _call_hook("on_step")


def call_soon() -> bool:
    return False


def drain_events() -> tuple[bytes, int]:
    global _lost_events
    lost, _lost_events = _lost_events, 0
    return b"".join([_log.popleft() for _ in range(len(_log))]), lost


@uncompiled
def before_optimizer(optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any:
    mark(_optimizer_code, id(optimizer))
    return _call_hook("wrap_closure", args, kwargs) if len(args) > 1 or kwargs else None


@uncompiled
def after_optimizer(optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> None:
    mark(END_OF[_optimizer_code])


@uncompiled
def on_gc(stage: str, info: dict[str, int], /) -> None:
    if _recording and _awake:
        code = _gc_code if stage == "start" else END_OF[_gc_code]
        _append_event(_this_thread(), ALL_THREADS, code, info["generation"])


@uncompiled
def on_dropped(code: int, detail: int, reference: object, /) -> None:
    if _recording:
        thread = _this_thread()
        thread.counter.count_event(code, detail)
        _append_event(thread, thread.number, code, detail)


def _describe_batch(batch: Any, depth: int) -> int:
    kind = type(batch)
    if issubclass(kind, dict):
        items: Any = dict.values(batch)
    elif issubclass(kind, list | tuple):
        items = (list if issubclass(kind, list) else tuple).__iter__(batch)
    elif type(seen := _call_hook("look_into", batch)) is tuple:
        shape, on_device = seen
        size = next(tuple.__iter__(shape), 0) if issubclass(type(shape), tuple) else 0
        size = size if type(size) is int and 0 < size < 1 << 31 else 0
        return size << 1 | bool(_edge_codes and on_device)
    else:
        items = [] if seen is None else [seen]
    for item in itertools.islice(items, _BATCH_BREADTH if depth else 0):
        if found := _describe_batch(item, depth - 1):
            return found
    return 0


def skip_measuring(iterator_id: int, full_batches: int = sys.maxsize, /) -> None:
    global _unmeasured
    _unmeasured = iterator_id, itertools.count(), full_batches


@uncompiled
def _describe_fetch(iterator_id: int, batch: object) -> int:
    skipped_id, fetched, full_batches = _unmeasured
    measures = iterator_id != skipped_id or not 0 < next(fetched) < full_batches
    no_grad = BATCH_NO_GRAD if _call_hook("grad_enabled") is False else 0
    _call_hook("on_batch", batch)
    return (_describe_batch(batch, _BATCH_DEPTH) if measures or _edge_codes else 0) << 1 | no_grad


class Probe:
    """Calls a function between the events that begin and end it, and passes for that function."""

    @uncompiled
    def __init__(
        self,
        function: Callable[..., Any],
        code: int,
        fetches: bool = False,
        keyword: str = "",
        code_if_false: int = 0,
    ) -> None:
        object.__setattr__(self, "__wrapped__", function)
        object.__setattr__(self, "_probe_settings", (code, fetches, keyword, code_if_false))

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    @uncompiled
    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.__wrapped__.__class__

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return operator.getitem, ([self.__wrapped__], 0)

    def __eq__(self, other: object) -> Any:
        return self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    @uncompiled_wrapper
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        code, fetches, keyword, code_if_false = self._probe_settings
        thread, bit, detail = _this_thread(), 1 << code, RAISED
        if not _recording or thread.inside & bit:
            return self.__wrapped__(*args, **kwargs)
        code = code_if_false if kwargs.get(keyword) is False else code
        subject = id(args[0]) if fetches and args else 0
        if code == _backward_code:
            _call_hook("on_backward")
        try:
            mark(code, subject)
            thread.inside |= bit
            result = self.__wrapped__(*args, **kwargs)
            detail = _describe_fetch(subject, result) if fetches else 0
            return result
        finally:
            thread.inside &= ~bit
            mark(END_OF[code], detail)

    # Dynamo breaks its graph at the C probe. This has it do the same here, with no warning.
    __call__._torchdynamo_disable = True  # type: ignore[attr-defined]


class MethodProbe(Probe):
    """A probe that binds as a function does."""

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)


class EnvironmentProbe(MethodProbe):
    """A probe on an environment's `step` or `reset`, of which only the outermost is logged."""

    @uncompiled_wrapper
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        code, counts, *_ = self._probe_settings
        thread, detail = _this_thread(), RAISED
        if not _recording or thread.inside & _IN_ENVIRONMENT:
            return self.__wrapped__(*args, **kwargs)
        try:
            mark(code)
            thread.inside |= _IN_ENVIRONMENT
            result, detail = self.__wrapped__(*args, **kwargs), 0
            if counts:
                _environments.count_step(id(args[0]), _count_transitions(result))
            return result
        finally:
            thread.inside &= ~_IN_ENVIRONMENT
            mark(END_OF[code], detail)

    __call__._torchdynamo_disable = True  # type: ignore[attr-defined]


@uncompiled
def _count_transitions(result: Any) -> int:
    rewards = result[1] if type(result) is tuple and len(result) > 1 else None
    if type(rewards) is list:
        return len(rewards) or 1
    is_array = type(rewards) is _hooks["array_type"] or type(rewards) is _hooks["tensor_type"]
    seen = _hooks["look_into"](rewards) if is_array else None
    return (seen[0][0] if seen and seen[0] else 1) or 1


def now_ns() -> int:
    return _now()


def set_hook(name: str, hook: Callable[..., Any] | None, /) -> None:
    global _now
    if name not in _hooks:
        raise KeyError(name)
    _hooks[name] = hook
    _now = _hooks["clock"] or time.perf_counter_ns


def be_patient(patience_ns: int, /) -> None:
    """Python can't tell whether another thread wants the GIL."""


def make_way() -> bool:
    return False


def set_codes(optimizer: int, gc: int, backward: int, /) -> None:
    global _optimizer_code, _gc_code, _backward_code
    _optimizer_code, _gc_code, _backward_code = optimizer, gc, backward


def watch_edges(code_bits: int, /) -> None:
    global _edge_codes
    _edge_codes = code_bits


def ignore_until_awake(code_bits: int, /) -> None:
    global _ignored_codes
    _ignored_codes = code_bits


def thread_number() -> int:
    return _this_thread().number


def thread_tags() -> dict[int, tuple[int, str | None]]:
    return {
        thread.ident: (thread.number, next((top[0].name for top in thread.stack[-1:]), None))
        for thread in _all_threads()
    }


def _all_threads() -> list[_Thread]:
    while True:
        with contextlib.suppress(RuntimeError):  # another thread has just joined them
            return list(_threads)


def start() -> None:
    global _recording, _awake, _ignored_codes, _totals_lock
    _totals_lock = _threading.RLock()  # after a fork, the old one may be held for ever
    for thread in _all_threads():
        thread.stack, thread.open, thread.inside = [], {}, 0
        thread.counter = _counter.ThreadCounter()
    _counter.forget_unfinished()
    _environments.forget()
    drain_spans()
    drain_calls(0)
    drain_events()
    _recording, _awake, _ignored_codes = True, False, 0


def stop() -> None:
    global _recording
    _recording = False
    time_ns = _now()
    for thread in _all_threads():
        while thread.stack:
            thread.close(-1, time_ns)


def is_recording() -> bool:
    return _recording


def is_awake() -> bool:
    return _recording and _awake
