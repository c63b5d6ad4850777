"""Logs each time that `torch.compile` compiles, and why it had to do so again."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stepwatch.attach.patches import Patches
from stepwatch.record import facts, faults
from stepwatch.record.core import core
from stepwatch.record.events import IN_BACKWARD, Event
from stepwatch.record.uncompiled import uncompiled
from stepwatch.store.records import Compile, storable

_Function = Callable[..., Any]

_MAX_GUARD_LENGTH = 300


class _Compiles:
    def __init__(self) -> None:
        self._failures_seen = self._count_failures()
        self._started = Compile(0, 0, "", False)

    def begin(self, arguments: Any = None) -> None:
        """Dynamo has just logged the guards that failed, the newest graph's first."""
        trigger = getattr(getattr(arguments, "callback_trigger", None), "name", "DYNAMO")
        known = core.now_ns(), 0, str(getattr(arguments, "compile_id", "")), trigger == "DYNAMO"
        self._started = Compile(*known)
        seen, self._failures_seen = self._failures_seen, self._count_failures()
        for code, reasons in list(self._failures().items()):
            if new := reasons[seen.get(id(code), 0) :]:
                guard = str(new[0]).partition("\n")[0][:_MAX_GUARD_LENGTH]
                place = storable(code.co_name), storable(code.co_filename), code.co_firstlineno
                self._started = Compile(*known, storable(guard), *place)

    def end(self, arguments: Any = None) -> None:
        self._started.end_ns = core.now_ns()
        facts.add(self._started)

    def _failures(self) -> dict[Any, list[Any]]:
        return getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {})

    def _count_failures(self) -> dict[int, int]:
        return {id(code): len(reasons) for code, reasons in list(self._failures().items())}


def compiling(patches: Patches, dynamo: ModuleType) -> None:
    compiles, graph_task = _Compiles(), sys.modules["torch"]._C._current_graph_task_id

    def logging_first(code: int, note: _Function) -> Callable[[_Function], _Function]:
        def wrap(original: _Function) -> _Function:
            @uncompiled
            def run_callbacks(*args: Any) -> Any:
                # On a device, a backward graph is compiled on autograd's thread.
                core.mark(code, IN_BACKWARD * (graph_task() != -1))
                with faults.contained("reading failed guards"):
                    note(*args[:1])
                return original(*args)

            return run_callbacks

        return wrap

    # Not registered as callbacks, since `torch.compiler.reset()` drops those.
    handler = dynamo.callback_handler
    patches.wrap(handler, "run_start_callbacks", logging_first(Event.COMPILE, compiles.begin))
    patches.wrap(handler, "run_end_callbacks", logging_first(Event.COMPILE + 1, compiles.end))
