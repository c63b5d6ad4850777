"""Shows where a PyTorch training run spends its time.

The names here, in `lightning` and in `transformers` are the public API. The rest is private.
"""

from stepwatch._profiler import Profiler, profile
from stepwatch._run import Run, load
from stepwatch._trace import Trace, load_trace, report_traces
from stepwatch._version import __version__
from stepwatch.attach import startup as _startup
from stepwatch.record.sources import iterate, step
from stepwatch.record.spans import span
from stepwatch.windows.actions import Action, schedule
from stepwatch.windows.handlers import print_table, save_traces
from stepwatch.windows.window import Window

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
