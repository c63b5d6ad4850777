"""stepwatch's version, the folder that tells its frames from the script's, and its own names."""

import os
from collections.abc import Callable
from typing import TypeVar

__version__ = "0.1.0"

PACKAGE_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")

_Named = TypeVar("_Named", bound=Callable[..., object])


def stable_name(value: _Named) -> _Named:
    """Have pickles call a public class or function `stepwatch.NAME`, so that it is free to move."""
    value.__module__ = "stepwatch"
    return value
