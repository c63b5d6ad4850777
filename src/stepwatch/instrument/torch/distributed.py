"""Logs a rank's collectives and its waiting. It issues none, and sets no communication hook."""

import functools
import sys
from types import ModuleType
from typing import Any

from stepwatch.instrument import versions
from stepwatch.instrument.patches import AnyFunction, Patches, Wrap
from stepwatch.instrument.torch import compiling
from stepwatch.record import facts, faults, identity
from stepwatch.record.lifecycle.collectives import collectives
from stepwatch.record.native.core import core
from stepwatch.record.native.events import IN_BACKWARD, Event
from stepwatch.record.native.uncompiled import uncompiled, uncompiled_wrapper
from stepwatch.store.records import Parallelism

_COLLECTIVES = ("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter")
_MESSAGES = ("send", "recv", "recv_anysource")
_MESSAGES_OF_A_PIPELINE = 20  # fewer may be a handshake at the start, and not part of each step
_BARRIER_OF_MESSAGES = "monitored_barrier"
# Calls that set up a scheme whose ranks differ by design, or whose waiting can't be seen.
_SCHEMES = {
    "torch.distributed.fsdp.fully_sharded_data_parallel": (
        "FullyShardedDataParallel.__init__",
        "FSDP1",
    ),
    "torch.distributed._composable.fsdp._fsdp_param_group": (
        "FSDPParamGroup.__init__",
        "FSDP2 before torch 2.6",
    ),
    "torch.distributed.pipelining.stage": ("_PipelineStageBase.__init__", "pipeline parallelism"),
    "torch.distributed.tensor.parallel.style": ("ColwiseParallel.__init__", "tensor parallelism"),
    "deepspeed.runtime.engine": ("DeepSpeedEngine.__init__", "DeepSpeed"),
    "megatron.core.parallel_state": ("initialize_model_parallel", "Megatron's parallelism"),
}


def install(patches: Patches) -> None:
    patches.on_undo(lambda: identity.remember(None))
    patches.on_undo(collectives.forget)
    patches.after_import("torch", _waiting_for_a_group)
    for name in _SCHEMES:
        patches.after_import(name, _schemes)


def _waiting_for_a_group(patches: Patches, torch: ModuleType) -> None:
    """Patch collectives once there is a process group, so that other scripts pay nothing."""
    c10d, is_watching = sys.modules.get("torch.distributed.distributed_c10d"), False

    def on_group(group: Any) -> None:
        nonlocal is_watching
        with faults.contained("counting collectives"):
            collectives.watch(group)
        with faults.contained("timing the wait for other ranks"):
            if group is not None and group.size() > 1:
                identity.remember((group.rank(), group.size()))
            if group is not None and not is_watching:
                is_watching = True
                _collectives(patches, torch)
                patches.wrap(torch.autograd, "_engine_run_backward", _wrap_backward)
                patches.after_import("torch.distributed.fsdp._fully_shard._fsdp_param_group", _fsdp)

    def before_a_change(group: Any) -> None:
        if core.is_recording():
            on_group(group)  # while torch still holds the one before

    if c10d:
        patches.before(c10d, "_update_default_pg", before_a_change)
        on_group(c10d.GroupMember.WORLD)


def _waiting(name: str, *, is_collective: bool = False) -> Wrap:
    """A wrapper that logs a call as waiting for other ranks. A collective's `self` is its group."""

    def wrap(original: AnyFunction) -> AnyFunction:
        logged = core.Probe(original, Event.SYNC)

        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if compiling.is_on():
                return original(self, *args, **kwargs)
            if name == _BARRIER_OF_MESSAGES:
                collectives.note_message(self)
            elif is_collective:
                collectives.note_call(self, name)
            return logged(self, *args, **kwargs)

        # pybind11 takes it for a subclass's override, and by its name knows not to call it twice.
        call.__code__ = call.__code__.replace(co_name=name)
        call.__name__, call.__doc__ = name, original.__doc__
        return uncompiled_wrapper(call)

    return wrap


def _collectives(patches: Patches, torch: ModuleType) -> None:
    """Wrap the process group's methods.

    They lie below the Python functions, which scripts import by name and Dynamo knows by identity.
    """
    distributed, messages = torch.distributed, 0

    def counting(original: AnyFunction) -> AnyFunction:
        @functools.wraps(original)
        def message(group: Any, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal messages
            collectives.note_message(group)
            if (messages := messages + 1) == _MESSAGES_OF_A_PIPELINE:
                facts.add(Parallelism("messages between single ranks, as in a pipeline"))
            return original(group, *args, **kwargs)

        return message

    def as_ddp_starts(group: Any, *args: Any, **kwargs: Any) -> None:
        if group.size() < distributed.get_world_size():
            facts.add(Parallelism("DDP over a part of the ranks"))

    patches.before(distributed, "_verify_params_across_processes", as_ddp_starts)
    for name in list(vars(distributed.ProcessGroup)):
        if name.startswith(_COLLECTIVES) or name.endswith("barrier"):
            patches.wrap(distributed.ProcessGroup, name, _waiting(name, is_collective=True))
        elif name in _MESSAGES:
            patches.wrap(distributed.ProcessGroup, name, counting)
    patches.wrap(distributed.Work, "wait", _waiting("wait"))
    of_buffers = "_broadcast_coalesced"
    patches.wrap(distributed, of_buffers, _waiting(of_buffers, is_collective=True))


def _fsdp(patches: Patches, module: ModuleType) -> None:
    """Log FSDP2's copy-out, which is where a device's stream waits for a layer's parameters."""
    patches.wrap(module, "foreach_all_gather_copy_out", _waiting("foreach_all_gather_copy_out"))

    def note_unknown_version(*args: Any, **kwargs: Any) -> None:
        # Without `_hook_first`, the wait at the end of a pass looks like work.
        if not versions.may_rely_on_torch("FSDP2's ranks are not compared."):
            facts.add(Parallelism("FSDP2 on this version of torch"))

    if not versions.knows_torch():
        patches.before(module.FSDPParamGroup, "__init__", note_unknown_version)


def _wrap_backward(run: AnyFunction) -> AnyFunction:
    @uncompiled_wrapper
    def _engine_run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        handles = [] if compiling.is_on() else _mark_end_of_work(outputs, kwargs)
        try:
            return run(outputs, *args, **kwargs)
        finally:
            for handle in handles:
                handle.remove()

    return _engine_run_backward


@uncompiled
def _mark_end_of_work(outputs: Any, options: dict[str, Any]) -> list[Any]:
    """Log where a backward pass turns from work to waiting, and return the hooks' handles.

    DDP and FSDP2 wait in a callback at the pass's end. Ours is queued earlier, and so runs before
    it.
    """
    torch, thread = sys.modules["torch"], core.thread_number()
    is_compiled = getattr(
        sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False
    )
    is_nested = torch._C._current_graph_task_id() != -1
    if is_compiled or is_nested or not options.get("accumulate_grad", True):
        return []

    # On a device, this runs on autograd's thread. The end of the pass ends the wait.
    unqueued = [functools.partial(core.mark_for, thread, Event.SYNC, IN_BACKWARD)]

    @uncompiled
    def queue(gradients: object) -> None:
        if unqueued:
            torch.autograd.Variable._execution_engine.queue_callback(unqueued.pop())

    with torch._C.DisableTorchFunction():  # a subclass or a mode would be asked
        return [_hook_first(each, queue) for each in outputs if getattr(each, "grad_fn", None)]


def _hook_first(tensor: Any, hook: AnyFunction) -> Any:
    """Add a hook that runs before the tensor's others, from one of which FSDP2 queues its wait."""
    if not (hooks := getattr(tensor, "_backward_hooks", None)) or not versions.knows_torch():
        return tensor.grad_fn.register_prehook(hook)
    handle = sys.modules["torch"].utils.hooks.RemovableHandle(hooks)
    ordered = {handle.id: hook, **hooks}
    hooks.clear()  # torch goes by the order of insertion, which `move_to_end` leaves as it is
    hooks.update(ordered)
    return handle


def _schemes(patches: Patches, module: ModuleType) -> None:
    """Note the use of a parallel scheme whose ranks can't be compared."""
    path, scheme = _SCHEMES[module.__name__]
    owner, _, name = path.rpartition(".")
    is_noted = False

    def note_scheme(*args: Any, **kwargs: Any) -> None:
        nonlocal is_noted
        if not is_noted:
            is_noted = True
            facts.add(Parallelism(scheme))

    patches.before(getattr(module, owner) if owner else module, name, note_scheme)
