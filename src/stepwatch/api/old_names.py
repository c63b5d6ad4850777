"""The names that earlier releases put into pickles, and where each of those things is.

A pickle imports its classes by module and name. `stepwatch/__init__.py` asks here only for a module
of ours that has no file, so an old module is in `sys.modules` only once a pickle has named it.
"""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType

from stepwatch.instrument.import_hooks import when_imported


class _Leftover:
    """Takes the place of what a pickled Trace had worked out, since it works that out again."""


def _now_in(module: str, *same: str, **renamed: str) -> dict[str, str]:
    return {old: f"{module}.{new}" for old, new in [*((x, x) for x in same), *renamed.items()]}


def _left_over(*names: str) -> dict[str, str]:
    return _now_in(__name__, **dict.fromkeys(names, "_Leftover"))


_SCHEMA = "stepwatch.analysis.schema"

# By old module and old name, the full name of the same thing today.
OLD_NAMES: dict[str, dict[str, str]] = {
    # Spans, profilers and what they hold, which end up in checkpoints.
    "stepwatch._errors": _now_in("stepwatch.system.errors", "InputError"),
    "stepwatch._profiler": _now_in("stepwatch", "Profiler"),
    "stepwatch._trainer_recorder": _now_in("stepwatch.api.trainer_recorder", "TrainerRecorder"),
    "stepwatch.attach.lightning_hooks": _now_in("stepwatch.instrument.lightning.trainer", "Timers"),
    "stepwatch.attach.patches": _now_in("stepwatch.instrument.patches", "Patches"),
    "stepwatch.record.sources": _now_in(
        "stepwatch.record.steps.sources", "iterate", "step", "TimedSource", "_TimedIterator"
    ),
    "stepwatch.windows.actions": _now_in("stepwatch.capture.schedule", "schedule", "Schedule"),
    "stepwatch.windows.handlers": _now_in(
        "stepwatch.api.handlers", "print_table", "save_traces", "_PrintTable", "_SaveTraces"
    ),
    # Runs, windows and reports.
    "stepwatch._report": _now_in("stepwatch.api.reports", "Report"),
    "stepwatch._run": _now_in("stepwatch", "Run", "load"),
    "stepwatch._trace_report": _now_in("stepwatch.api.reports", "TracesReport"),
    "stepwatch.windows.averages": _now_in("stepwatch.api.key_averages", "Average", "KeyAverages"),
    "stepwatch.windows.window": _now_in("stepwatch", "Window"),
    "stepwatch.analysis.report": _now_in(
        f"{_SCHEMA}.parts",
        *("Finding", "HotFunction", "HotLine", "Phase", "Resources", "RunInfo", "Steps", "Where"),
        *("WorkerFunction", "WorkerLine"),
        FunctionProfile="ProfileFile",
        Span="SpanSummary",
    ),
    "stepwatch.analysis.run_report": _now_in(
        f"{_SCHEMA}.run",
        *("KeptWindow", "Outlier", "Quantiles", "RankSpread", "Slowdown", "Stalled", "Thread"),
        "Windows",
        Change="SlowerPart",
    ),
    "stepwatch.analysis.traces.report": _now_in(
        f"{_SCHEMA}.trace",
        *("Collective", "Copy", "Device", "Holder", "Idle", "Kernel", "LaunchDelay", "Memory"),
        *("Module", "Operator", "RankWait", "Step", "TraceSummary"),
    ),
    # A trace that was loaded into memory.
    "stepwatch._trace": _now_in("stepwatch", "Trace", "load_trace", "report_traces"),
    "stepwatch.traces.columns": _now_in(
        "stepwatch.traces.columns", Detail="EventDetail", Kind="EventKind"
    ),
    "stepwatch.traces.faults": _now_in("stepwatch.traces.errors", "Damage"),
    "stepwatch.analysis.traces.flops": _now_in("stepwatch.analysis.trace.flops", "Flops"),
    "stepwatch.analysis.traces.callers": _left_over("Callers"),
    "stepwatch.analysis.traces.host": _left_over("Host"),
    "stepwatch.analysis.traces.intervals": _left_over("Intervals"),
    "stepwatch.analysis.traces.module_calls": _left_over("ModuleCalls"),
    "stepwatch.analysis.traces.subject": _left_over("Subject"),
    "stepwatch.analysis.traces.timeline": _left_over("Timeline"),
    "stepwatch.analysis.traces.tree": _left_over("Amounts", "Tree"),
    "stepwatch.analysis.traces.work": _left_over("Work"),
}


def spec_of(module: str) -> ModuleSpec | None:
    """How to import an old module, or a package that held one. None for any other name."""
    is_package = any(each.startswith(f"{module}.") for each in OLD_NAMES)
    if not (is_package or module in OLD_NAMES):
        return None
    return ModuleSpec(module, _OldModuleLoader(), is_package=is_package)  # type: ignore[arg-type]


class _OldModuleLoader:
    """Makes an empty module, which looks each old name up when it is asked for."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _answer_old_names(module)


def _answer_old_names(module: ModuleType) -> None:
    names = OLD_NAMES.get(module.__name__, {})

    def look_up(name: str) -> object:
        if name not in names:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        home, _, new_name = names[name].rpartition(".")
        return getattr(importlib.import_module(home), new_name)

    vars(module)["__getattr__"] = look_up


# This one still has its file. A pickle names `stepwatch._trace` before it, which brings us here.
when_imported("stepwatch.traces.columns", _answer_old_names)
