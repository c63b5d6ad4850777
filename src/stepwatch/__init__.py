"""Shows where a PyTorch training run spends its time.

The names here, in `lightning` and in `transformers` are the public API. The rest is private.
"""

import importlib as _importlib
import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING

from stepwatch.capture.schedule import Action, schedule
from stepwatch.launch import startup as _startup
from stepwatch.record.spans.span import span
from stepwatch.record.steps.sources import iterate, step
from stepwatch.system.package import __version__

if _TYPE_CHECKING:
    from importlib.machinery import ModuleSpec as _ModuleSpec

    from stepwatch.api.handlers import print_table, save_traces
    from stepwatch.api.profiler import Profiler, profile
    from stepwatch.api.run import Run, load
    from stepwatch.api.trace import Trace, load_trace, report_traces
    from stepwatch.api.window import Window
else:
    # These load at their first use, so that a script with only spans pays for none of them. Those
    # that `__all__` lacks are private, and are here for pickles, which name them `stepwatch.NAME`.
    _LAZY_NAMES = {
        "api.handlers": ("print_table", "save_traces", "_PrintTable", "_SaveTraces"),
        "api.key_averages": ("Average", "KeyAverages"),
        "api.profiler": ("Profiler", "profile"),
        "api.reports": ("Report", "TracesReport"),
        "api.run": ("Run", "load"),
        "api.trace": ("Trace", "load_trace", "report_traces"),
        "api.trainer_recorder": ("TrainerRecorder",),
        "api.window": ("Window",),
        "capture.schedule": ("Schedule",),
        "record.steps.sources": ("TimedSource", "_TimedIterator"),
        "system.errors": ("InputError",),
    }

    def __getattr__(name: str) -> object:
        for module, names in _LAZY_NAMES.items():
            if name in names:
                value = getattr(_importlib.import_module(f"stepwatch.{module}"), name)
                return globals().setdefault(name, value) if name in __all__ else value
        raise AttributeError(f"module 'stepwatch' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Action",
    "Profiler",
    "Run",
    "Trace",
    "Window",
    "__version__",
    "iterate",
    "load",
    "load_trace",
    "print_table",
    "profile",
    "report_traces",
    "save_traces",
    "schedule",
    "span",
    "step",
]


class _OldModuleFinder:
    """Finds the modules of earlier releases, which their pickles name."""

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "_ModuleSpec | None":
        if not name.startswith("stepwatch."):
            return None
        from stepwatch.api.old_names import spec_of  # which `import stepwatch` does without

        return spec_of(name)


# Last, where only an import that has failed reaches it. A new list, as in `import_hooks`.
_sys.meta_path = [*_sys.meta_path, _OldModuleFinder()]
_startup.on_import()
