"""Python's own threads, locks, clock and pid, whatever the script has put in their place.

gevent, eventlet and tests replace the functions of these modules. A new copy has the originals.
"""

import os
import sys
from collections.abc import Callable
from importlib.machinery import BuiltinImporter
from importlib.util import module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["getpid", "thread", "time", "times"]

# It is the copies in `os` that get replaced.
getpid: Callable[[], int] = sys.modules[os.name].getpid
times: Callable[[], os.times_result] = sys.modules[os.name].times


def _new_copy(name: str) -> ModuleType:
    spec = BuiltinImporter.find_spec(name)
    assert spec
    BuiltinImporter.exec_module(module := module_from_spec(spec))
    return module


if TYPE_CHECKING:
    import _thread as thread
    import time
else:
    thread, time = _new_copy("_thread"), _new_copy("time")
