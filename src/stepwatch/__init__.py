"""Shows where a PyTorch training run spends its time.

The names here, in `lightning` and in `transformers` are the public API. The rest is private.
"""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from stepwatch.capture.schedule import Action, schedule
from stepwatch.launch import startup as _startup
from stepwatch.record.spans.span import span
from stepwatch.record.steps.sources import iterate, step
from stepwatch.system.package import __version__

if _TYPE_CHECKING:
    from stepwatch.api.handlers import print_table, save_traces
    from stepwatch.api.profiler import Profiler, profile
    from stepwatch.api.run import Run, load
    from stepwatch.api.trace import Trace, load_trace, report_traces
    from stepwatch.api.window import Window
else:
    # These load at their first use, so that a script with only spans pays for none of them.
    _API_MODULES = {
        **dict.fromkeys(["print_table", "save_traces"], "handlers"),
        **dict.fromkeys(["Profiler", "profile"], "profiler"),
        **dict.fromkeys(["Run", "load"], "run"),
        **dict.fromkeys(["Trace", "load_trace", "report_traces"], "trace"),
        "Window": "window",
    }

    def __getattr__(name: str) -> object:
        if name not in _API_MODULES:
            raise AttributeError(f"module 'stepwatch' has no attribute {name!r}")
        module = _importlib.import_module(f"stepwatch.api.{_API_MODULES[name]}")
        return globals().setdefault(name, getattr(module, name))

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

_startup.on_import()
