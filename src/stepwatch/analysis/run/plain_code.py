"""Tells the samples that ran no tensor operation: Python code, sleeps, I/O, numpy and logging."""

import sys
from collections.abc import Callable
from typing import Final

import numpy as np

from stepwatch.analysis.run.loop import MODEL_WORK, Mask
from stepwatch.analysis.run.samples import Samples, share_bounds
from stepwatch.analysis.stacks import Frame, Stack
from stepwatch.store.records import Function
from stepwatch.store.rows import OTHER
from stepwatch.store.samples import State, Trait

TENSOR_LIBRARIES: Final = ("torch", "triton")  # Triton launches its kernels from Python
_NOT_TENSOR_CODE = (
    sys.stdlib_module_names - {"builtins", "math", "operator", "_operator", "functools", "__main__"}
) | {"numpy", "scipy", "pandas", "sklearn", "cv2", "PIL"}
LOGGING: Final = ("torchmetrics", "tensorboard", "tensorboardX", "wandb", "mlflow", "tqdm")
_CONVERSIONS = ("torch.tensor", "torch.as_tensor", "torch.Tensor", "torch.tolist")

_NEARLY_ALL = 0.85  # of a place's samples, from which a sign is the rule there
# The share of its samples in which a line of tensor operations may hold the GIL. The smallest ones
# keep it while they parse their arguments and wrap their results.
_TENSORS_HOLD_THE_GIL = 0.75
_TENSORS_BLOCK = 0.4  # the share in which such a line may be blocked
_CALLED_BY_TORCH = 3  # a library's frame with torch among this many innermost ones works for torch


def plain_code(samples: Samples) -> Mask:
    """The samples in which no tensor operation was running."""
    known = [_is_plain(stack) for stack in samples.stacks]
    plain: Mask = np.array([bool(each) for each in known], bool)[samples.stack]
    unknown: Mask = np.array([each is None for each in known], bool)[samples.stack]
    unknown &= samples.in_phases(*MODEL_WORK, OTHER)

    # A tensor operation releases the GIL and runs. Python code keeps it, and a sleep stops.
    in_python = samples.in_state(State.GIL_HELD) & samples.in_state(State.RUNNING)
    found = _nearly_always(samples, _leaf_function, in_python, ~plain, _TENSORS_HOLD_THE_GIL)
    found |= _nearly_always(samples, _leaf_line, in_python, unknown, _TENSORS_HOLD_THE_GIL)
    found &= ~_indexing_in_the_model(samples, unknown)
    blocked = samples.in_state(State.BLOCKED)
    found |= _nearly_always(samples, _leaf_line, blocked, unknown, _TENSORS_BLOCK)
    return plain | (unknown & found)


def tensor_work(samples: Samples, plain: Mask) -> Mask:
    """The samples in which tensor operations were seen to run. Some are neither this nor plain."""
    known = samples.where(lambda stack: stack.frames and _is_plain(stack) is False)
    totals = samples.seconds_by(_leaf_function, ~plain)
    released = ~plain & (known | ~samples.in_state(State.GIL_HELD))
    functions = {
        function
        for function, seconds in samples.seconds_by(_leaf_function, released).items()
        if seconds > (1 - _NEARLY_ALL) * totals[function]
    }
    return ~plain & (known | samples.where(lambda stack: _leaf_function(stack) in functions))


def is_logging(stack: Stack) -> bool:
    return any(
        frame.function.package in LOGGING or "tensorboard" in frame.function.file
        for frame in stack.below_own
    )


def _indexing_in_the_model(samples: Samples, within: Mask) -> Mask:
    """The samples on the model's lines that mostly slice tensors, which keeps the GIL.

    Indexing a list is too quick to be most of a line.
    """
    within = within & samples.where(lambda stack: stack.in_model)
    indexing = within & samples.where(lambda x: x.callee.endswith("[]"))
    totals = samples.seconds_by(_leaf_line, within)
    lines = {x for x, s in samples.seconds_by(_leaf_line, indexing).items() if s > totals[x] / 2}
    return within & samples.where(lambda stack: _leaf_line(stack) in lines)


def _nearly_always(
    samples: Samples, place: Callable[[Stack], object], sign: Mask, within: Mask, usual: float
) -> Mask:
    """The samples of those places where `sign` is the rule, and surely more so than `usual`."""
    totals = samples.seconds_by(place, within)
    counts = samples.count_by(lambda stack: [place(stack)], within)
    chosen = {
        key
        for key, seconds in samples.seconds_by(place, within & sign).items()
        if (share := seconds / totals[key]) >= _NEARLY_ALL
        and share_bounds(share, counts[key])[0] > usual
    }
    return samples.where(lambda stack: place(stack) in chosen)


def _is_plain(stack: Stack) -> bool | None:
    """Whether a stack is in no tensor operation, or None where the code alone doesn't say."""
    if not stack.frames:
        return False
    if is_logging(stack):
        return True
    leaf = stack.frames[-1]
    if any(frame.function.package in TENSOR_LIBRARIES for frame in stack.below_own[-1:]):
        return False
    if not leaf.is_own:
        in_torch = any(
            x.function.package in TENSOR_LIBRARIES for x in stack.below_own[-_CALLED_BY_TORCH:]
        )
        return None if leaf.function.traits & Trait.SEES_TORCH else not in_torch
    package = leaf.callee.partition(".")[0]
    if package == "torch":
        return None if leaf.callee in _CONVERSIONS else False
    if package in _NOT_TENSOR_CODE or (
        leaf.function.traits & Trait.NUMPY_ONLY and not stack.in_model
    ):
        return True
    return None


def _leaf_function(stack: Stack) -> Function | None:
    if not stack.frames:
        return None
    return (stack.own if stack.frames[-1].is_own else stack.frames)[-1].function


def _leaf_line(stack: Stack) -> Frame | None:
    return stack.frames[-1]._replace(callee="") if stack.frames else None
