"""Logs `step` and `reset` of gymnasium's, gym's and stable-baselines3's environments."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from stepwatch.instrument.patches import AnyFunction, Patches
from stepwatch.instrument.torch.compile_events import before_compiling
from stepwatch.record import faults
from stepwatch.record.native.core import core
from stepwatch.record.native.events import Event
from stepwatch.record.native.uncompiled import uncompiled_wrapper

_BASES = {
    "gymnasium.core": "Env",
    "gymnasium.vector.vector_env": "VectorEnv",
    "gym.core": "Env",
    "stable_baselines3.common.vec_env.base_vec_env": "VecEnv",
}
_METHODS = {"step": Event.ENVIRONMENT, "reset": Event.RESET}


class _Environments:
    """Puts probes on each class under a base. It holds none of them, since a class may be local."""

    def __init__(self) -> None:
        self._bases: list[type] = []
        self._needs_fronts = False

    def watch(self, patches: Patches, base: type) -> None:
        def wrap(_: AnyFunction) -> Any:
            def __init_subclass__(kind: type, /, **options: Any) -> None:
                if own:
                    own.__func__(kind, **options)
                else:
                    super(base, kind).__init_subclass__(**options)  # type: ignore[arg-type]
                self._probe(kind)

            return classmethod(__init_subclass__)

        own = vars(base).get("__init_subclass__")
        patches.wrap(base, "__init_subclass__", wrap)
        patches.on_undo(lambda: _take_off(base))
        self._bases.append(base)
        for kind in _classes_under(base):
            self._probe(kind)

    def make_traceable(self) -> None:
        self._needs_fronts = True
        for kind in (kind for base in self._bases for kind in _classes_under(base)):
            self._probe(kind)

    @faults.guarded("timing environments")
    def _probe(self, kind: type) -> None:
        for name, code in _METHODS.items():
            method = before = vars(kind).get(name)
            if type(method) is FunctionType and method.__code__ is not _FRONTS_CODE:
                method = core.EnvironmentProbe(method, code, fetches=name == "step")
            if type(method) is core.EnvironmentProbe and self._needs_fronts:
                method = _front(method, sys.modules["torch"].compiler.is_dynamo_compiling)
            if method is not before:
                setattr(kind, name, method)


def _classes_under(base: type) -> list[type]:
    kinds = [base]
    for kind in kinds:  # which grows meanwhile
        kinds += type.__subclasses__(kind)
    return kinds


def _take_off(base: type) -> None:
    for kind in _classes_under(base):
        for name in _METHODS:
            method: Any = vars(kind).get(name)
            is_front = type(method) is FunctionType and method.__code__ is _FRONTS_CODE
            if is_front or type(method) is core.EnvironmentProbe:
                setattr(kind, name, method.__wrapped__)


def _front(probe: Any, is_compiling: Callable[[], bool]) -> AnyFunction:
    """A function for Dynamo to trace. It may be pickled, and so names nothing of ours."""
    original = probe.__wrapped__

    @uncompiled_wrapper
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return (original if is_compiling() else probe)(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    front: Any = FunctionType(call.__code__, original.__globals__, closure=call.__closure__)
    front.__signature__ = inspect.signature(original)
    return functools.update_wrapper(front, original)


_FRONTS_CODE = next(x for x in _front.__code__.co_consts if type(x) is CodeType)


def install(patches: Patches) -> None:
    watched = _Environments()

    def environments(patches: Patches, module: ModuleType) -> None:
        core.set_hook("array_type", sys.modules["numpy"].ndarray)
        watched.watch(patches, getattr(module, _BASES[module.__name__]))

    def compiled_environments(patches: Patches, torch: ModuleType) -> None:
        before_compiling(patches, watched.make_traceable)

    for name in _BASES:
        patches.after_import(name, environments)
    patches.after_import("torch", compiled_environments)
