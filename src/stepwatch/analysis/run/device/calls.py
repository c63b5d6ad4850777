"""Tests on one stack for what it may do with a device: wait for it, copy, or only launch."""

from stepwatch.analysis.run.plain_code import TENSOR_LIBRARIES
from stepwatch.analysis.stacks import Stack
from stepwatch.store.samples import COPYING_CALLS, READING_CALLS, Trait

_PRINTING = ("_tensor_str.py",)
_TORCHS_READS = ("synchronize", "empty_cache", "__format__", "__array__", "_maybe_opt_step")
_BUILTIN_READS = ("float", "int", "bool")
_LAUNCHING = ("/nn/", "/optim/", "/autograd/", "inductor")


def called(stack: Stack) -> str:
    """The name of the native call that a stack is in, unless that is another library's."""
    package, _, name = stack.callee.partition(".")
    return name if package in ("", "torch") and name.isidentifier() else ""


def copies(stack: Stack) -> bool:
    """Whether a stack is in a copy to or from a device.

    In a dataset, `to()` only changes a type.
    """
    name = called(stack)
    return name in COPYING_CALLS and (name == "cuda" or not in_loader(stack))


def reads(stack: Stack) -> bool:
    """Whether a stack is in a call that is known to wait for a result, such as `.item()`."""
    if not stack.frames or in_loader(stack):
        return False
    leaf = stack.frames[-1]
    if leaf.function.package == "torch" and (
        leaf.function.name in _TORCHS_READS or any(map(leaf.is_torch, _PRINTING))
    ):
        return True
    return called(stack) in (*READING_CALLS, *_BUILTIN_READS)


def only_launches(stack: Stack) -> bool:
    """Whether a stack is in a layer, an optimizer, a backward pass or Triton.

    Those wait for no result, but only for room in the launch queue.
    """
    # Launchers are made by `exec`, and so go by their caller.
    written = [frame for frame in stack.frames[-2:] if frame.function.file != "<string>"]
    function = written[-1].function if written else None
    if not function or function.package not in TENSOR_LIBRARIES:
        return False
    file = function.file.replace("\\", "/")
    return function.package != "torch" or any(part in file for part in _LAUNCHING)


def in_loader(stack: Stack) -> bool:
    """Whether a stack is inside a DataLoader, where all work is on the host's own tensors."""
    return any(frame.is_dataloader for frame in stack.frames)


def handles_tensors(stack: Stack) -> bool:
    """Whether the innermost frame is in a library that uses torch, even if only to log."""
    leaf = stack.frames[-1] if stack.frames else None
    return bool(leaf and not leaf.is_own and leaf.function.traits & Trait.SEES_TORCH)


def moves_inputs(stack: Stack) -> bool:
    """Whether a stack is in DDP's copying of the inputs, before it calls the model."""
    return any(x.function.name == "_to_kwargs" and not x.is_own for x in stack.frames)
