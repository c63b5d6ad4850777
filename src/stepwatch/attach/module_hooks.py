"""Puts each module's calls into the trace under its path, for the length of one window.

Nothing is set on a module, so a model that is copied or saved holds nothing of ours. The patch is
on the class, and is lifted while compiled code runs, so that Dynamo neither traces nor guards it.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from stepwatch.attach.annotations import Annotations
from stepwatch.record import faults
from stepwatch.record.uncompiled import uncompiled, uncompiled_wrapper
from stepwatch.store.trace_names import MODULE_PATH

_Function = Callable[..., Any]


class ModulePaths:
    """A path starts with its model's class. A second model of that class gets a number."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._models: dict[str, weakref.ref[Any]] = {}

    def of(self, module: Any) -> str | None:
        reference, path = self._known.get(id(module), (None, None))
        return path if reference and reference() is module else None

    def learn(self, module: Any, outer_path: str | None, candidates: list[Any]) -> str:
        """A module that is in none of the candidates goes under its caller, or else is a model."""
        self._known = {key: x for key, x in self._known.items() if x[0]() is not None}
        owners = [
            (len(inner), x)
            for x in candidates
            if id(module) in (inner := set(map(id, x.modules())))
        ]
        top = max(owners, key=lambda each: each[0])[1] if owners else module
        name = self.of(top)
        if name is None and outer_path and not owners:
            name = f"{outer_path}.({type(module).__name__})"
        elif name is None:
            base = name = type(getattr(top, "_modules", {}).get("_orig_mod", top)).__name__
            number = 1
            while name in self._models and self._models[name]() is not None:
                name = f"{base}#{(number := number + 1)}"
            self._models[name] = weakref.ref(top)
        for path, inner_module in top.named_modules(prefix=name):
            if self.of(inner_module) is None:
                self._known[id(inner_module)] = weakref.ref(inner_module), path
        return self.of(module) or name


def annotate_modules(annotations: Annotations, paths: ModulePaths) -> None:
    torch = sys.modules["torch"]
    module_type, original = torch.nn.Module, torch.nn.Module._call_impl
    is_compiling, thread = torch.compiler.is_dynamo_compiling, threading.get_ident()
    running: list[tuple[Any, str]] = []
    is_active = True
    compiled_in: object = None  # the frame that entered compiled code

    @uncompiled
    def begin(module: Any) -> bool:
        nonlocal is_active
        if not is_active or threading.get_ident() != thread:
            return False
        if (path := paths.of(module)) is None:
            try:
                outer, outer_path = running[-1] if running else (None, None)
                candidates = [outer] if running else _global_modules(module_type)
                path = paths.learn(module, outer_path, candidates)
            except Exception as error:
                is_active = False
                faults.report("naming modules", error)
                return False
        running.append((module, path))
        annotations.change(module_type, MODULE_PATH + path, True)
        return True

    @uncompiled
    def end() -> None:
        running.pop()
        annotations.change(module_type, "", False)

    @functools.wraps(original)
    @uncompiled_wrapper
    def _call_impl(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # `module.compile()` during a window keeps this function for good.
        if is_compiling() or not begin(module):
            return original(module, *args, **kwargs)
        try:
            return original(module, *args, **kwargs)
        finally:
            end()

    def switch(old: _Function, new: _Function) -> None:
        if vars(module_type)["_call_impl"] is old:
            module_type._call_impl = new

    def wrap_switch(set_callback: _Function) -> _Function:
        @uncompiled
        def _maybe_set_eval_frame(callback: Any) -> Any:
            nonlocal compiled_in
            caller = id(sys._getframe(1))
            if is_active and compiled_in is None and callback is not None:
                compiled_in = caller
                switch(_call_impl, original)
            elif is_active and compiled_in == caller and callback is None:
                compiled_in = None
                switch(original, _call_impl)
            return set_callback(callback)

        return _maybe_set_eval_frame

    def undo() -> None:
        nonlocal is_active
        is_active = False
        switch(_call_impl, original)

    if frames := sys.modules.get("torch._dynamo.eval_frame"):
        annotations.patches.wrap(frames, "_maybe_set_eval_frame", wrap_switch)
    annotations.patches.on_undo(undo)
    switch(original, _call_impl)


def _global_modules(module_type: type) -> list[Any]:
    """Where a script calls `model.encoder(x)`, the model is mostly one of its globals."""
    frame: Any = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith(("torch.", "stepwatch.")):
        frame = frame.f_back
    values = list(frame.f_globals.values()) if frame else []
    return [each for each in values if issubclass(type(each), module_type)]
