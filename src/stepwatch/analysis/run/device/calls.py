"""What a stack's innermost call may do with a device: wait for it, copy, or only launch."""

from stepwatch.analysis.run.plain_code import TENSOR_LIBRARIES
from stepwatch.analysis.stacks import Stack
from stepwatch.store.samples import COPYING_CALLS, READING_CALLS, Trait

_PRINTING = ("_tensor_str.py",)
_TORCHS_READS = ("synchronize", "empty_cache", "__format__", "__array__", "_maybe_opt_step")
_BUILTIN_READS = ("float", "int", "bool")
_LAUNCHING = ("/nn/", "/optim/", "/autograd/", "inductor")


def called(stack: Stack) -> str:
    """The name of the native call that it is in, unless that is known to be another library's."""
    package, _, name = (stack.frames[-1].callee if stack.frames else "").partition(".")
    return name if package in ("", "torch") and name.isidentifier() else ""


def copies(stack: Stack) -> bool:
    """In a dataset, `to()` changes a type."""
    name = called(stack)
    return name in COPYING_CALLS and (name == "cuda" or not in_loader(stack))


def reads(stack: Stack) -> bool:
    """Whether it is in one of the calls that are known to wait for a result."""
    if not stack.frames or in_loader(stack):
        return False
    leaf = stack.frames[-1]
    if leaf.function.package == "torch" and (
        leaf.function.name in _TORCHS_READS or any(map(leaf.is_torch, _PRINTING))
    ):
        return True
    return called(stack) in (*READING_CALLS, *_BUILTIN_READS)


def only_launches(stack: Stack) -> bool:
    """Layers, optimizers, backward passes and Triton wait only for room in the queue."""
    # Launchers are made by `exec`, and so go by their caller.
    written = [frame for frame in stack.frames[-2:] if frame.function.file != "<string>"]
    function = written[-1].function if written else None
    if not function or function.package not in TENSOR_LIBRARIES:
        return False
    file = function.file.replace("\\", "/")
    return function.package != "torch" or any(part in file for part in _LAUNCHING)


def in_loader(stack: Stack) -> bool:
    """What runs there is work on the host's own tensors."""
    return any(frame.is_torch("data/dataloader.py") for frame in stack.frames)


def handles_tensors(stack: Stack) -> bool:
    """Of a library's frame, even one that only logs."""
    leaf = stack.frames[-1] if stack.frames else None
    return bool(leaf and not leaf.is_own and leaf.function.traits & Trait.SEES_TORCH)


def moves_inputs(stack: Stack) -> bool:
    """As DDP does before it calls the model."""
    return any(x.function.name == "_to_kwargs" and not x.is_own for x in stack.frames)
