"""Logs each time that `torch.compile` compiles, and why it had to do so again."""

import re
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from msgspec.structs import replace

from stepwatch.instrument.patches import Patches
from stepwatch.instrument.torch.dynamo import note_missing_rules, put_up_all
from stepwatch.record import facts, faults
from stepwatch.record.native.core import core
from stepwatch.record.native.events import IN_BACKWARD, Event
from stepwatch.record.native.uncompiled import uncompiled
from stepwatch.store.records import Compile, storable

_Function = Callable[..., Any]

_MAX_GUARD_LENGTH = 300


class _Compiles:
    def __init__(self) -> None:
        self._failures_seen = self._count_failures()
        self._started = Compile(0, 0, "", False)

    def begin(self, arguments: Any = None) -> None:
        trigger = getattr(getattr(arguments, "callback_trigger", None), "name", "DYNAMO")
        number = getattr(arguments, "compile_id", "") if arguments else _callers_compile_id()
        is_tracing = trigger == "DYNAMO" and bool(arguments or number)
        self._started = Compile(core.now_ns(), 0, str(number), is_tracing)
        self._read_failures()
        note_missing_rules()

    def end(self, arguments: Any = None) -> None:
        self._started.end_ns = core.now_ns()
        self._read_failures()
        facts.add(self._started)

    def _read_failures(self) -> None:
        """Dynamo logs them just before it begins, or in older versions just after."""
        seen, self._failures_seen = self._failures_seen, self._count_failures()
        for code, reasons in list(self._failures().items()):
            if new := reasons[seen.get(id(code), 0) :]:  # the newest graph's comes first
                self._started = replace(
                    self._started,
                    failed_guard=storable(_guard_in(str(new[0]))),
                    function=storable(code.co_name),
                    file=storable(code.co_filename),
                    line=code.co_firstlineno,
                )

    def _failures(self) -> dict[Any, list[Any]]:
        return getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {})

    def _count_failures(self) -> dict[int, int]:
        return {id(code): len(reasons) for code, reasons in list(self._failures().items())}


def _guard_in(reason: str) -> str:
    """Older versions write a local as `L['name']`, and pad the line before its comment."""
    line = re.sub(r"\bL\['(\w+)'\]", r"\1", reason.partition("\n")[0])
    return re.sub(r"\s+(#|$)", r"  \1", line).rstrip()[:_MAX_GUARD_LENGTH]


def _callers_compile_id() -> object:
    """Older versions give their callbacks no argument."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch._dynamo.convert_frame":
        frame = frame.f_back
    while frame and frame.f_code.co_name != "_compile":
        frame = frame.f_back
    return frame.f_locals.get("compile_id", "") if frame else ""


def compiling(patches: Patches, dynamo: ModuleType) -> None:
    try:
        _log_compiles(patches, dynamo)
    except Exception:
        put_up_all()  # nothing would announce the first compile
        raise


def _log_compiles(patches: Patches, dynamo: ModuleType) -> None:
    compiles, graph_task = _Compiles(), sys.modules["torch"]._C._current_graph_task_id

    def logging_first(code: int, note: _Function) -> Callable[[_Function], _Function]:
        def wrap(original: _Function) -> _Function:
            @uncompiled
            def run_callbacks(*args: Any) -> Any:
                # On a device, a backward graph is compiled on autograd's thread.
                core.mark(code, IN_BACKWARD * (graph_task() != -1))
                with faults.contained("keeping hooks out of compiled code"):
                    put_up_all()
                with faults.contained("reading failed guards"):
                    note(*args[:1])
                return original(*args)

            return run_callbacks

        return wrap

    # Not registered as callbacks, since `torch.compiler.reset()` drops those.
    handler = dynamo.callback_handler
    patches.wrap(handler, "run_start_callbacks", logging_first(Event.COMPILE, compiles.begin))
    patches.wrap(handler, "run_end_callbacks", logging_first(Event.COMPILE_END, compiles.end))
