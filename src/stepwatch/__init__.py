"""Shows where a PyTorch training run spends its time.

The names here, in `lightning` and in `transformers` are the public API. The rest is private.
"""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING

# Each of these loads its heavy parts at first use. A module `__getattr__` could do that for them,
# but Python then looks `stepwatch.span` up the slow way, which adds a seventh to a span's cost.
from stepwatch.api.handlers import print_table, save_traces
from stepwatch.api.profiler import Profiler, profile
from stepwatch.api.run import Run, load
from stepwatch.api.trace import Trace, load_trace, report_traces
from stepwatch.api.window import Window
from stepwatch.capture.schedule import Action, schedule
from stepwatch.launch import startup as _startup
from stepwatch.record.spans.span import span
from stepwatch.record.steps.sources import iterate, step
from stepwatch.system.package import __version__

if _TYPE_CHECKING:
    from importlib.machinery import ModuleSpec as _ModuleSpec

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
