"""Whether Dynamo is tracing the caller, for code that must not import torch."""

from collections.abc import Callable
from types import ModuleType

from stepwatch.instrument.import_hooks import when_imported

is_on: Callable[[], bool] = bool


def _use_torchs(torch: ModuleType) -> None:
    global is_on
    # This runs inside the script's import of any torch, however old.
    is_on = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)


when_imported("torch", _use_torchs)
