"""What the profilers need of torch, and of whichever of Lightning's two packages is in use."""

import functools
import importlib
import logging
import sys
from types import ModuleType

from stepwatch.instrument.import_hooks import when_imported
from stepwatch.instrument.lightning.actions import LIGHTNING_PACKAGES


def import_torch() -> ModuleType:
    """torch, which only PyTorchProfiler needs. The other profilers work where it is missing."""
    return importlib.import_module("torch")


def pass_for_a_profiler(ours: type) -> None:
    """Make a class count as Lightning's Profiler to `isinstance`, which LightningCLI goes by."""

    def register(module: ModuleType) -> None:
        module.Profiler.register(ours)

    for package in LIGHTNING_PACKAGES:
        when_imported(f"{package}.profilers.profiler", register)


def misconfiguration(message: str) -> Exception:
    """Lightning's MisconfigurationException. Each package has its own, and this is either."""
    names = [f"{package}.utilities.exceptions" for package in LIGHTNING_PACKAGES]
    for name in names:
        if not any(each in sys.modules for each in names):
            try:
                importlib.import_module(name)
            except ImportError:
                continue
    kinds = tuple(sys.modules[x].MisconfigurationException for x in names if x in sys.modules)
    return _all_of(kinds or (ValueError,))(message)


@functools.cache
def _all_of(kinds: tuple[type[Exception], ...]) -> type[Exception]:
    return kinds[0] if len(kinds) == 1 else type("MisconfigurationException", kinds, {})


def log_report(text: str, package: str | None) -> None:
    """Log a report where Lightning's own would go, so that a script's handlers still get it."""
    package = package or next((x for x in LIGHTNING_PACKAGES if x in sys.modules), None)
    logger = logging.getLogger(
        f"{package}.profilers.profiler" if package else "stepwatch.lightning"
    )
    if not package:
        logger.setLevel(logger.level or logging.INFO)
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())
            logger.propagate = False
    logger.info(text)
