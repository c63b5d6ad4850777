"""Shows where a PyTorch training run spends its time.

The names here are the public API. The subpackages are private.
"""

from stepwatch._profiler import Profiler, profile
from stepwatch._run import Run, load
from stepwatch._version import __version__
from stepwatch.attach import startup as _startup
from stepwatch.record.sources import iterate, step
from stepwatch.record.spans import span

__all__ = ["Profiler", "Run", "__version__", "iterate", "load", "profile", "span", "step"]

_startup.on_import()
