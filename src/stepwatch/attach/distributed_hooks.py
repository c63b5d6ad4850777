"""Logs where a rank waits for others. It issues no collective, and sets no communication hook."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stepwatch.attach import compiling
from stepwatch.attach.patches import Patches, Wrap
from stepwatch.record import facts, faults, identity
from stepwatch.record.core import core
from stepwatch.record.events import IN_BACKWARD, Event
from stepwatch.record.uncompiled import uncompiled, uncompiled_wrapper
from stepwatch.store.records import Parallelism

_Function = Callable[..., Any]

_COLLECTIVES = ("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter")
_MESSAGES, _MESSAGES_OF_A_PIPELINE = ("send", "recv"), 20
# Calls that set up a scheme whose ranks differ by design, or whose waiting can't be seen.
_SCHEMES = {
    "torch.distributed.fsdp.fully_sharded_data_parallel": (
        "FullyShardedDataParallel.__init__",
        "FSDP1",
    ),
    "torch.distributed.pipelining.stage": ("_PipelineStageBase.__init__", "pipeline parallelism"),
    "torch.distributed.tensor.parallel.style": ("ColwiseParallel.__init__", "tensor parallelism"),
    "deepspeed.runtime.engine": ("DeepSpeedEngine.__init__", "DeepSpeed"),
    "megatron.core.parallel_state": ("initialize_model_parallel", "Megatron's parallelism"),
}


def install(patches: Patches) -> None:
    patches.on_undo(lambda: identity.remember(None))
    patches.after_import("torch", _waiting_for_a_group)
    for name in _SCHEMES:
        patches.after_import(name, _schemes)


def _waiting_for_a_group(patches: Patches, torch: ModuleType) -> None:
    """A script with no process group pays for none of this."""
    c10d, is_watching = sys.modules.get("torch.distributed.distributed_c10d"), False

    def on_group(group: Any) -> None:
        nonlocal is_watching
        with faults.contained("timing the wait for other ranks"):
            if group is not None and group.size() > 1:
                identity.remember((group.rank(), group.size()))
            if group is not None and not is_watching:
                is_watching = True
                _collectives(patches, torch)
                patches.wrap(torch.autograd, "_engine_run_backward", _wrap_backward)
                patches.after_import("torch.distributed.fsdp._fully_shard._fsdp_param_group", _fsdp)

    def wrap(original: _Function) -> _Function:
        @functools.wraps(original)
        def _update_default_pg(group: Any) -> None:
            original(group)
            if core.is_recording():
                on_group(group)

        return _update_default_pg

    if c10d:
        patches.wrap(c10d, "_update_default_pg", wrap)
        on_group(c10d.GroupMember.WORLD)


def _waiting(name: str) -> Wrap:
    def wrap(original: _Function) -> _Function:
        logged = core.Probe(original, Event.SYNC)

        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return (original if compiling.is_on() else logged)(self, *args, **kwargs)

        # pybind11 takes it for a subclass's override, and by its name knows not to call it twice.
        call.__code__ = call.__code__.replace(co_name=name)
        call.__name__, call.__doc__ = name, original.__doc__
        return uncompiled_wrapper(call)

    return wrap


def _collectives(patches: Patches, torch: ModuleType) -> None:
    """Below the Python functions, which scripts import by name and Dynamo knows by identity."""
    distributed, messages = torch.distributed, 0

    def counting(original: _Function) -> _Function:
        @functools.wraps(original)
        def message(*args: Any, **kwargs: Any) -> Any:
            nonlocal messages
            if (messages := messages + 1) == _MESSAGES_OF_A_PIPELINE:
                facts.add(Parallelism("messages between single ranks, as in a pipeline"))
            return original(*args, **kwargs)

        return message

    def checking_the_group(original: _Function) -> _Function:
        @functools.wraps(original)
        def _verify_params_across_processes(group: Any, *args: Any, **kwargs: Any) -> Any:
            if group.size() < distributed.get_world_size():
                facts.add(Parallelism("DDP over a part of the ranks"))
            return original(group, *args, **kwargs)

        return _verify_params_across_processes

    patches.wrap(
        distributed, "_verify_params_across_processes", checking_the_group
    )  # as DDP starts
    for name in list(vars(distributed.ProcessGroup)):
        if name.startswith(_COLLECTIVES) or name.endswith("barrier"):
            patches.wrap(distributed.ProcessGroup, name, _waiting(name))
        elif name in _MESSAGES:
            patches.wrap(distributed.ProcessGroup, name, counting)
    patches.wrap(distributed.Work, "wait", _waiting("wait"))
    patches.wrap(
        distributed, "_broadcast_coalesced", _waiting("_broadcast_coalesced")
    )  # of buffers


def _fsdp(patches: Patches, module: ModuleType) -> None:
    """Where a device's stream waits for a layer's parameters."""
    patches.wrap(module, "foreach_all_gather_copy_out", _waiting("foreach_all_gather_copy_out"))


def _wrap_backward(run: _Function) -> _Function:
    @uncompiled_wrapper
    def _engine_run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        handle = None if compiling.is_on() else _mark_end_of_work(outputs, kwargs)
        try:
            return run(outputs, *args, **kwargs)
        finally:
            if handle:
                handle.remove()

    return _engine_run_backward


@uncompiled
def _mark_end_of_work(outputs: Any, options: dict[str, Any]) -> Any:
    """DDP and FSDP2 wait in a callback at the pass's end. One queued earlier runs before it."""
    torch, thread = sys.modules["torch"], core.thread_number()
    node = next(filter(None, (getattr(each, "grad_fn", None) for each in outputs)), None)
    is_compiled = getattr(
        sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False
    )
    is_nested = torch._C._current_graph_task_id() != -1
    if not node or is_compiled or is_nested or not options.get("accumulate_grad", True):
        return None

    # On a device, this runs on autograd's thread. The end of the pass ends the wait.
    wait = functools.partial(core.mark_for, thread, Event.SYNC, IN_BACKWARD)

    @uncompiled
    def queue(gradients: object) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(wait)

    return node.register_prehook(queue)


def _schemes(patches: Patches, module: ModuleType) -> None:
    path, scheme = _SCHEMES[module.__name__]
    owner, _, name = path.rpartition(".")
    is_noted = False

    def wrap(original: _Function) -> _Function:
        @functools.wraps(original)
        def set_up(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_noted
            if not is_noted:
                is_noted = True
                facts.add(Parallelism(scheme))
            return original(*args, **kwargs)

        return set_up

    patches.wrap(getattr(module, owner) if owner else module, name, wrap)
