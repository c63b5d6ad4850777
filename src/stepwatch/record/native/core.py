"""Chooses the C core, or its Python twin where that was not built."""

import os
from typing import TYPE_CHECKING

from stepwatch.record.native.events import Event

if TYPE_CHECKING:
    from stepwatch.record.native import _core as core
elif os.environ.get("STEPWATCH_CORE") == "python":
    from stepwatch.record.native import twin as core
else:
    try:
        from stepwatch.record.native import _core as core
    except ImportError:
        from stepwatch.record.native import twin as core

__all__ = ["CORE_NAME", "core"]

CORE_NAME = "python" if core.__name__.endswith("twin") else "c"

core.set_codes(Event.OPTIMIZER, Event.GC, Event.BACKWARD)
