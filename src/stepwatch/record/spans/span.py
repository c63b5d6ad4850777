"""Spans as users hold them: context managers and decorators."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final, TypeVar, cast

from stepwatch.record import faults
from stepwatch.record.accelerator import synchronize
from stepwatch.record.native.core import core
from stepwatch.record.native.uncompiled import uncompiled, uncompiled_wrapper

if TYPE_CHECKING:  # it loads msgspec, which `import stepwatch` must not
    from stepwatch.record.spans.function_profiles import FunctionProfiles

_Function = TypeVar("_Function", bound=Callable[..., Any])

MAX_NAMES: Final = 16384  # so that memory stays flat if a script puts a counter into its names
OVERFLOW_NAME: Final = "(other spans)"

span = core.span
span.__module__ = "stepwatch"  # so that pickles hold only the public name


class Span(core.SpanBase):
    """A named stretch of time. One object serves every use of its name, on every thread."""

    __slots__ = ()

    def __call__(self, function: _Function) -> _Function:
        if not callable(function):
            raise TypeError(f"a span decorates a function, not {function!r}; or use it in `with`")
        return cast(_Function, functools.wraps(function)(_wrap(function, self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(span, sync=isinstance(self, SyncSpan)), (self.name,)

    def __repr__(self) -> str:
        return f"stepwatch.span({self.name!r}{', sync=True' * isinstance(self, SyncSpan)})"


class SyncSpan(Span):
    """A span with `sync=True`, which waits for the device at both ends and shares the totals."""

    __slots__ = ()

    @uncompiled
    def __enter__(self) -> "SyncSpan":
        _wait_for_device()
        span(self.name).__enter__()
        return self

    @uncompiled
    def __exit__(self, *exception: object) -> None:
        try:
            _wait_for_device()
        finally:
            span(self.name).__exit__(*exception)


class ProfiledSpan(Span):
    """A span that runs cProfile while it is open. It may be a plain Span again by its end."""

    __slots__ = ()

    @uncompiled
    def __enter__(self) -> "ProfiledSpan":
        super(Span, self).__enter__()
        try:  # not `faults.contained`, whose own end would be profiled
            if _profiles and core.is_recording():
                _profiles.enter(self.name)
        except Exception as error:
            _stop_profiling(error)
        return self

    @uncompiled
    def __exit__(self, *exception: object) -> None:
        try:
            if _profiles:
                _profiles.exit(self.name)
        except Exception as error:
            _stop_profiling(error)
        finally:
            super(Span, self).__exit__(*exception)


_profiles: "FunctionProfiles | None" = None
_profiled: list[Span] = []


def profile_functions(names: list[str], profiles: "FunctionProfiles | None") -> None:
    """Choose the spans to profile. They change in place, since the script may hold them."""
    global _profiles, _profiled
    for each in _profiled:
        each.__class__ = Span
    _profiles, _profiled = profiles, [span(name) for name in names]
    for each in _profiled:
        each.__class__ = ProfiledSpan


def _stop_profiling(error: Exception) -> None:
    faults.report("function profiling", error)
    profile_functions([], None)


def _wait_for_device() -> None:
    if core.is_recording():
        synchronize()


@uncompiled
def make_span(name: Any, *, sync: bool = False) -> Any:
    """What `span()` calls for a name that it has not cached, and for its other forms."""
    if callable(name):  # a bare `@span`
        return make_span(getattr(name, "__qualname__", type(name).__name__), sync=sync)(name)
    if not isinstance(name, str):
        raise TypeError(f"a span's name must be a string, not {type(name).__name__}")
    name = str.__str__(name)
    if name not in core.span_cache and len(core.span_cache) >= MAX_NAMES:
        if core.is_recording():
            name = OVERFLOW_NAME
        else:  # a decorator would keep the wrong name into the next run
            core.span_cache.clear()
    return SyncSpan(name) if sync else core.span_cache.setdefault(name, Span(name))


make_span.__qualname__ = "span"  # as errors about its arguments should call it
core.set_hook("make_span", make_span)


def _wrap(function: Callable[..., Any], timer: Span) -> Callable[..., Any]:
    """Time the function's work, which for generators and coroutines comes after the call."""
    import inspect  # slow to import

    name = timer.name
    # Looked up on each call, which is the form that compiled code knows to leave out.
    options = {"sync": True} if isinstance(timer, SyncSpan) else {}

    @uncompiled_wrapper
    def call(*args: Any, **kwargs: Any) -> Any:
        with span(name, **options):
            return function(*args, **kwargs)

    @uncompiled_wrapper
    def generate(*args: Any, **kwargs: Any) -> Any:
        return (yield from _Resumptions(function(*args, **kwargs), timer))

    async def await_result(*args: Any, **kwargs: Any) -> Any:
        return await _Resumptions(function(*args, **kwargs), timer)

    if inspect.isasyncgenfunction(function):
        raise TypeError("a span can't decorate an async generator; use `with span(...)` inside it")
    if inspect.iscoroutinefunction(function):
        return await_result
    return generate if inspect.isgeneratorfunction(function) else call


class _Resumptions:
    """Times each stretch that a generator or coroutine runs, and not the time it is suspended."""

    def __init__(self, suspended: Any, timer: Span) -> None:
        self._suspended, self._timer = suspended, timer
        self.close = suspended.close

    def __iter__(self) -> Any:
        return self

    __await__ = __iter__

    def send(self, value: Any = None) -> Any:
        with self._timer:
            return self._suspended.send(value)

    __next__ = send

    def throw(self, *exception: Any) -> Any:
        with self._timer:
            return self._suspended.throw(*exception)
