"""Logs `step` and `reset` of gymnasium's, gym's and stable-baselines3's environments."""

import functools
import sys
from types import FunctionType, ModuleType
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
    """Puts probes on each class under a base, since every one has methods of its own."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._probed: list[tuple[type, str]] | None = []  # None once Dynamo may meet them

    def watch(self, base: type) -> None:
        def wrap(_: AnyFunction) -> Any:
            def __init_subclass__(kind: type, /, **options: Any) -> None:
                if own:
                    own.__func__(kind, **options)
                else:
                    super(base, kind).__init_subclass__(**options)  # type: ignore[arg-type]
                self._probe(kind)

            return classmethod(__init_subclass__)

        own = vars(base).get("__init_subclass__")
        self._patches.wrap(base, "__init_subclass__", wrap)
        kinds = [base]
        for kind in kinds:  # which grows meanwhile
            kinds += type.__subclasses__(kind)
            self._probe(kind)

    def make_traceable(self) -> None:
        probed, self._probed = self._probed, None
        for kind, name in probed or ():
            if type(vars(kind).get(name)) is core.EnvironmentProbe:
                self._patches.wrap(kind, name, _front)

    @faults.guarded("timing environments")
    def _probe(self, kind: type) -> None:
        for name, code in _METHODS.items():
            if type(vars(kind).get(name)) is FunctionType:
                probe = functools.partial(core.EnvironmentProbe, code=code, fetches=name == "step")
                self._patches.wrap(kind, name, probe)
                if self._probed is None:
                    self._patches.wrap(kind, name, _front)
                else:
                    self._probed.append((kind, name))


def _front(probe: Any) -> AnyFunction:
    original, is_compiling = probe.__wrapped__, sys.modules["torch"].compiler.is_dynamo_compiling

    @functools.wraps(original)
    @uncompiled_wrapper
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return (original if is_compiling() else probe)(*args, **kwargs)
        except BaseException as error:
            faults.hide_this_frame(error)
            raise

    return call


def install(patches: Patches) -> None:
    watched = _Environments(patches)

    def environments(patches: Patches, module: ModuleType) -> None:
        core.set_hook("array_type", sys.modules["numpy"].ndarray)
        watched.watch(getattr(module, _BASES[module.__name__]))

    def compiled_environments(patches: Patches, torch: ModuleType) -> None:
        before_compiling(patches, watched.make_traceable)

    for name in _BASES:
        patches.after_import(name, environments)
    patches.after_import("torch", compiled_environments)
