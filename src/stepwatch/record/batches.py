"""Looks into a batch that is no plain tensor or container, and runs none of the script's code."""

import sys
from typing import Any

from stepwatch.record import faults
from stepwatch.record.stored import defined, stored


@faults.guarded("measuring batches")
def look_into(value: object) -> tuple[Any, bool] | dict[Any, Any] | None:
    """An array's shape and whether it is on a device; or the dict that a UserDict holds."""
    kind = type(value)
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return shape_of_tensor(value)
    if issubclass(kind, array := vars(sys.modules.get("numpy", sys)).get("ndarray", ())):
        return array.shape.__get__(value), False
    attributes = stored(value)
    if "shape" in attributes:
        return attributes["shape"], False
    data = attributes.get("data")
    return data if issubclass(type(data), dict) else None


def shape_of_tensor(tensor: Any) -> tuple[tuple[int, ...], bool] | None:
    """With whether it is on a device. None where only the script's code could tell."""
    torch = sys.modules["torch"]
    base, dispatch = torch.Tensor, defined(type(tensor), "__torch_dispatch__")
    # A subclass may be asked for its sizes there.
    is_torchs = str(defined(type(tensor), "__module__")).startswith("torch.")
    if not (is_torchs or dispatch is defined(base, "__torch_dispatch__")):
        return None
    with torch._C.DisableTorchFunction():
        if base.is_nested.__get__(tensor):
            return None
        return base.shape.__get__(tensor), not base.is_cpu.__get__(tensor)
