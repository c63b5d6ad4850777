"""Lightning's labels for modules in a trace."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Final

from stepwatch.attach.module_hooks import listen_to_modules
from stepwatch.attach.patches import Patches

ACTION_PREFIX: Final = "[pl][profile]"

_Label = Callable[[str], Callable[[], None]]  # begins a range, and returns what ends it


def label_modules(patches: Patches, model: Any, begin: _Label) -> None:
    names = {
        id(module): (module, f"[pl][module]{kind.__module__}.{kind.__name__}: {path}")
        for path, module in model.named_modules()
        if path and (kind := type(module))
    }
    listen_to_modules(patches, lambda x: begin(names[id(x)][1]) if id(x) in names else None)


class RegisterRecordFunction:
    """Labels the forward passes of a model's modules, for any torch profiler that is running.

    The model itself is not changed, and compiled code is left alone.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._patches = model, Patches()

    def __enter__(self) -> None:
        label_modules(self._patches, self._model, _record)

    def __exit__(self, *exception: object) -> None:
        self._patches.undo()


def _record(name: str) -> Callable[[], None]:
    record = sys.modules["torch"].autograd.profiler.record_function(name)
    record.__enter__()
    return functools.partial(record.__exit__, None, None, None)
