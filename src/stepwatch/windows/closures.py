"""Reads the arguments back out of the functions that torch.profiler's factories make."""

from types import FunctionType
from typing import Any


def closure_of(function: object, module: str, factory: str) -> dict[str, Any] | None:
    """None unless that factory made the function."""
    if not isinstance(function, FunctionType) or function.__module__ != module:
        return None
    if not function.__qualname__.startswith(f"{factory}.<locals>."):
        return None
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    return dict(zip(function.__code__.co_freevars, values, strict=True))
