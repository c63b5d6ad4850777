"""Checks PyTorchProfiler's options, with Lightning's errors where it has one."""

import difflib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final

from stepwatch.api.handlers import as_plain_handler
from stepwatch.api.options import check_metric, check_window_settings
from stepwatch.capture.schedule import action_of, as_plain_data
from stepwatch.lightning._base import deprecated
from stepwatch.lightning._packages import import_torch, misconfiguration
from stepwatch.store.records import WindowSettings
from stepwatch.system.errors import InputError

DEFAULT: Final = "default"

_DEFAULTS = WindowSettings()
_CAPS = ("max_window_steps", "max_window_s", "max_window_mb", "keep_windows")
_DEPRECATED = {
    "use_cpu": "Give `activities`.",
    "use_cuda": "Give `activities`.",
    "enabled": "Use PassThroughProfiler to record nothing.",
    "local_rank": "The Trainer sets it.",
    "record_functions": "Without it, every action is labelled.",
}
_NAMED = (
    *("dirpath", "filename", "group_by_input_shapes", "emit_nvtx", "export_to_chrome"),
    *("row_limit", "sort_by_key", "record_module_names", "table_kwargs"),
)
_OURS = ("export_to_flame_graph", "metric", "profiled_functions", *_DEPRECATED, *_CAPS)
_NOT_PASSED_ON = ("activities", "schedule", "on_trace_ready", "record_shapes", "acc_events")


@dataclass
class Options:
    """PyTorchProfiler's options once they are checked. Its pickles hold them by these names."""

    settings: WindowSettings
    schedule: Callable[[int], object] | str | None  # or DEFAULT
    handler: Callable[[Any], object] | str | None  # or DEFAULT
    for_torch: dict[str, Any]
    stack_metric: str | None  # if stacks are exported
    labelled: frozenset[str] | None  # None for all actions
    is_enabled: bool
    local_rank: int | None


def check_options(given: dict[str, Any], emit_nvtx: bool) -> Options:
    torchs = set(inspect.signature(import_torch().profiler.profile).parameters)
    for name in given.keys() - torchs - set(_OURS):
        close = difflib.get_close_matches(name, [*torchs, *_OURS, *_NAMED], 1)
        fix = f"Did you mean {close[0]!r}?" if close else "Give its own, or torch.profiler's."
        raise TypeError(f"PyTorchProfiler has no option {name!r}. {fix}")
    labelled = _labelled(given)
    for name in (each for each in _DEPRECATED if each in given):
        deprecated(f"`{name}` is deprecated. {_DEPRECATED[name]}")
    metric = check_metric(given.get("metric", "self_cpu_time_total"))
    exports_stacks = bool(given.get("export_to_flame_graph"))
    settings = check_window_settings(
        schedule=None,
        operators=None,
        activities=_activities(given),
        record_shapes=bool(given.get("record_shapes")),
        with_flops=bool(given.get("with_flops")),
        peak_flops=None,
        profile_memory=given.get("profile_memory"),
        with_stack=given.get("with_stack") or exports_stacks,
        emit_nvtx=emit_nvtx,
        capture_on_slowdown=False,
        **{name: given.get(name, getattr(_DEFAULTS, name)) for name in _CAPS},
    )
    handler = given.get("on_trace_ready", DEFAULT)
    if "on_trace_ready" in given and handler is not None and not callable(handler):
        raise InputError(f"on_trace_ready can't be {handler!r}. Give a function of a window")
    passed_on = (given.keys() & torchs) - {*_NOT_PASSED_ON, *_OURS, "with_stack"}
    return Options(
        settings=settings,
        schedule=_checked_schedule(given["schedule"]) if "schedule" in given else DEFAULT,
        handler=as_plain_handler(handler),
        for_torch={name: given[name] for name in passed_on},
        stack_metric=metric if exports_stacks else None,
        labelled=labelled,
        is_enabled=bool(given.get("enabled", True)),
        local_rank=given.get("local_rank"),
    )


def default_sort_key(settings: WindowSettings) -> str:
    is_on_cuda = "cuda" in (settings.activities or ["cuda"]) and import_torch().cuda.is_available()
    return "cuda_time_total" if is_on_cuda else "cpu_time_total"


def check_table_options(table_kwargs: dict[str, Any]) -> None:
    positional = {"sort_by", "row_limit"}
    table = import_torch().autograd.profiler_util.EventList.table
    valid = set(inspect.signature(table).parameters) - positional - {"self"}
    for key in (each for each in table_kwargs if each not in valid):
        cause = f"Should be within {valid}."
        if key in positional:
            cause = "This is already a positional argument of the Profiler."
        raise KeyError(f"Found invalid table_kwargs key: {key}. {cause}")


def _checked_schedule(schedule: Any) -> Callable[[int], object] | None:
    if schedule is None:
        return None
    if not callable(schedule):
        raise misconfiguration(f"Schedule should be a callable. Found: {schedule}")
    first = schedule(0)
    try:
        action_of(first)
    except InputError:
        message = f"Schedule should return a `torch.profiler.ProfilerAction`. Found: {first}"
        raise misconfiguration(message) from None
    plain: Callable[[int], object] = as_plain_data(schedule)
    return plain


def _activities(given: dict[str, Any]) -> Iterable[object] | None:
    activities = given.get("activities") or None
    if given.get("use_cuda") is None:
        return activities
    adds_cuda = bool(given["use_cuda"] and import_torch().cuda.is_available())
    return [*(activities or ["cpu"]), *["cuda"] * adds_cuda]


def _labelled(given: dict[str, Any]) -> frozenset[str] | None:
    old, new = given.get("profiled_functions"), given.get("record_functions")
    if old is not None:
        deprecated("`PyTorchProfiler.profiled_functions` has been renamed to `record_functions`.")
        if new is not None:
            raise misconfiguration(
                "`profiled_functions` and `record_functions` are one option. Give only the latter."
            )
    names = new if old is None else old
    return None if names is None else frozenset([names] if isinstance(names, str) else names)
