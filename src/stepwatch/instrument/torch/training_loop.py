"""Logs what a training loop asks of torch: fetches, backward passes, optimizers and modes."""

import functools
import gc
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stepwatch.instrument.patches import AnyFunction, Patches
from stepwatch.instrument.torch import checkpoints
from stepwatch.instrument.torch.compile_events import before_compiling, compiling
from stepwatch.instrument.torch.dynamo import optimizer_hooks
from stepwatch.instrument.torch.weights import Weights
from stepwatch.record import faults
from stepwatch.record.native.core import core
from stepwatch.record.native.events import RAISED, Event
from stepwatch.record.native.uncompiled import uncompiled_wrapper
from stepwatch.record.steps.sources import open_iterator
from stepwatch.system.attributes import stored

mode_listeners: list[Callable[[object], None]] = []  # given a model whose mode is being set


def install(patches: Patches, weights: Weights) -> None:
    gc.callbacks.append(core.on_gc)
    patches.on_undo(lambda: gc.callbacks.remove(core.on_gc) if core.on_gc in gc.callbacks else None)

    def optimizers(patches: Patches, torch: ModuleType) -> None:
        _optimizers(patches, torch, weights)

    for hook in (_fetching, _backward, optimizers, _grad_scaler, _modes):
        patches.after_import("torch", hook)
    patches.after_import("torch._dynamo", compiling)
    checkpoints.install(patches)


def _fetching(patches: Patches, torch: ModuleType) -> None:
    loading = torch.utils.data.dataloader
    is_compiling = torch.compiler.is_dynamo_compiling

    def wrap_iter(original: AnyFunction) -> AnyFunction:
        @functools.wraps(original)
        @uncompiled_wrapper
        def __iter__(loader: object) -> Any:
            return original(loader) if is_compiling() else open_iterator(loader, original)

        return __iter__

    def wrap_next(original: AnyFunction) -> AnyFunction:
        return core.MethodProbe(original, Event.FETCH, fetches=True)

    def front(fetch: AnyFunction) -> AnyFunction:
        @functools.wraps(fetch)
        @uncompiled_wrapper
        def __next__(iterator: Any) -> Any:
            try:
                return fetch(iterator)
            except BaseException as error:
                faults.hide_this_frame(error)
                raise

        return __next__

    def wrap_shutdown(original: AnyFunction) -> AnyFunction:
        logged, is_finalizing = core.Probe(original, Event.STOP_WORKERS), sys.is_finalizing

        @functools.wraps(original)
        @uncompiled_wrapper
        def _shutdown_workers(iterator: Any) -> Any:
            if is_finalizing():  # an iterator's finalizer may run once our globals are cleared
                return original(iterator)
            # Persistent workers are stopped after the loop, as are ones that have stopped before.
            state = stored(iterator)
            in_loop = not (state.get("_shutdown", True) or state.get("_persistent_workers"))
            return logged(iterator) if in_loop else original(iterator)

        return _shutdown_workers

    core.set_hook("tensor_type", torch.Tensor)
    core.set_hook("in_function_mode", torch._C._is_torch_function_mode_enabled)
    core.set_hook("grad_enabled", torch.is_grad_enabled)
    patches.on_undo(lambda: core.set_hook("grad_enabled", None))
    patches.on_undo(lambda: core.set_hook("on_batch", None))
    patches.wrap(loading.DataLoader, "__iter__", wrap_iter)
    patches.wrap(loading._BaseDataLoaderIter, "__next__", wrap_next)
    before_compiling(patches, lambda: patches.wrap(loading._BaseDataLoaderIter, "__next__", front))
    patches.wrap(loading._MultiProcessingDataLoaderIter, "_shutdown_workers", wrap_shutdown)


def _backward(patches: Patches, torch: ModuleType) -> None:
    # Every way to run a backward pass comes through here. The engine's objects hold no state.
    def wrap(engine: Any) -> Any:
        logged = type(type(engine).__name__, (type(engine),), {"__module__": "torch._C"})()
        logged.run_backward = core.Probe(
            engine.run_backward, Event.BACKWARD, keyword="accumulate_grad", code_if_false=Event.GRAD
        )
        return logged

    patches.wrap(torch.autograd.Variable, "_execution_engine", wrap)


@faults.guarded("timing closures")
def _wrap_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A closure's forward pass is not the optimizer's time."""
    if len(args) > 1 and _is_closure(args[1]):
        return (args[0], core.Probe(args[1], Event.CLOSURE), *args[2:]), kwargs
    if _is_closure(kwargs.get("closure")):
        return args, kwargs | {"closure": core.Probe(kwargs["closure"], Event.CLOSURE)}
    return None


def _is_closure(value: object) -> bool:
    # Some optimizers are given the model here, and must get the real one.
    return callable(value) and not issubclass(type(value), type | sys.modules["torch"].nn.Module)


def _optimizers(patches: Patches, torch: ModuleType, weights: Weights) -> None:
    module = sys.modules["torch.optim.optimizer"]
    is_compiling = torch.compiler.is_dynamo_compiling

    def wrap_setup(original: AnyFunction) -> AnyFunction:
        @functools.wraps(original)
        @uncompiled_wrapper
        def __init__(optimizer: object, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if not is_compiling():
                weights.note(optimizer)
                core.mark(Event.SETUP, id(optimizer))

        return __init__

    def put_up_fronts(handles: tuple[Any, Any]) -> None:
        for handle, front in zip(handles, optimizer_hooks(torch), strict=True):
            if handle.id in (hooks := handle.hooks_dict_ref()):
                hooks[handle.id] = front  # in its place, since a step may be going through them

    core.set_hook("wrap_closure", _wrap_closure)
    handles = (
        module.register_optimizer_step_pre_hook(core.before_optimizer),
        module.register_optimizer_step_post_hook(core.after_optimizer),
    )
    for handle in handles:
        patches.on_undo(handle.remove)
    before_compiling(patches, functools.partial(put_up_fronts, handles))
    patches.wrap(module.Optimizer, "__init__", wrap_setup)


def _grad_scaler(patches: Patches, torch: ModuleType) -> None:
    is_compiling = torch.compiler.is_dynamo_compiling

    def wrap_step(original: AnyFunction) -> AnyFunction:
        @functools.wraps(original)
        @uncompiled_wrapper
        def step(scaler: object, optimizer: object, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(scaler, optimizer, *args, **kwargs)
            detail = RAISED
            try:
                core.mark(Event.SCALER, id(optimizer))
                result = original(scaler, optimizer, *args, **kwargs)
                detail = 0
                return result
            finally:
                core.mark(Event.SCALER_END, detail)

        return step

    patches.wrap(torch.amp.GradScaler, "step", wrap_step)


def _modes(patches: Patches, torch: ModuleType) -> None:
    is_compiling = torch.compiler.is_dynamo_compiling
    in_parent = False

    def wrap_train(original: AnyFunction) -> AnyFunction:
        @functools.wraps(original)
        @uncompiled_wrapper
        def train(self: object, mode: bool = True) -> Any:
            nonlocal in_parent
            if is_compiling() or in_parent:
                return original(self, mode)
            # Listeners run in training mode, or their time would pass for validation.
            if mode is True:
                core.mark(Event.TRAIN_MODE)
            for listener in mode_listeners:
                listener(self)
            if mode is not True:
                core.mark(Event.EVAL_MODE)
            in_parent = True
            try:
                return original(self, mode)
            finally:
                in_parent = False

        return train

    patches.wrap(torch.nn.Module, "train", wrap_train)
