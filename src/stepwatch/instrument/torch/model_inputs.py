"""Reads the size of what a model is called on, without running any of the script's code."""

import sys
from typing import Any

from stepwatch.record.steps.batches import first_tensor, shape_of_tensor
from stepwatch.system.attributes import stored

_MAX_MODULES = 4096


def input_of(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    """None while a model is traced or exported, where asking for a size would change the graph."""
    torch, tensor = sys.modules["torch"], first_tensor((args[1:], kwargs), depth=4)
    return tensor if type(tensor) is torch.Tensor and not torch._C._is_tracing() else None


def shape_of(tensor: Any) -> tuple[int, ...]:
    return (shape_of_tensor(tensor) or ((),))[0] if tensor is not None else ()


def samples_in(shape: tuple[int, ...], is_time_major: bool) -> int:
    """0 if that is not known."""
    return 0 if is_time_major or not shape else shape[0] if shape[1:] else 1


def takes_time_first(model: object) -> bool:
    """Whether any layer takes time as its first dimension, which then may not count samples."""
    modules = [model]
    for module in modules:  # which grows meanwhile
        if (attributes := stored(module)).get("batch_first") is False:
            return True
        if len(modules) < _MAX_MODULES:
            modules += attributes.get("_modules", {}).values()
    return False
