"""Which versions of other people's code we know, and what is switched off on the rest."""

import re
import sys
from typing import Final

from stepwatch.record import faults

Version = tuple[int, int]

OLDEST: Final[dict[str, Version]] = {
    "torch": (2, 4),
    "lightning": (2, 2),
    "pytorch_lightning": (2, 2),
    "transformers": (4, 45),
}
NEWEST_TORCH: Final[Version] = (2, 14)

_WITHOUT_TORCH = "Only spans, stepwatch.iterate() and stepwatch.step() are recorded."
_WITHOUT_A_TRAINER = "Its Trainer is recorded as a plain loop, with no stages or hooks."


def version_of(package: str) -> Version | None:
    """A package's major and minor version, or None if it is not imported or has none."""
    text = getattr(sys.modules.get(package), "__version__", None)
    numbers = re.match(r"(\d+)\.(\d+)", text) if isinstance(text, str) else None
    return (int(numbers[1]), int(numbers[2])) if numbers else None


def is_too_old(package: str) -> bool:
    version = version_of(package) if package in OLDEST else None
    return version is not None and version < OLDEST[package]


def knows_torch() -> bool:
    version = version_of("torch")
    return version is not None and OLDEST["torch"] <= version <= NEWEST_TORCH


def may_hook(module: str) -> bool:
    """Whether a module's package is new enough to patch, with a warning if not.

    torch has to be too, since without its hooks the phases would be wrong.
    """
    for package in ("torch", module.partition(".")[0]):
        if is_too_old(package):
            faults.note(
                f"{_named(package)} is too old for stepwatch, which needs "
                f"{_written(OLDEST[package])} or later. "
                f"{_WITHOUT_TORCH if package == 'torch' else _WITHOUT_A_TRAINER}"
            )
            return False
    return True


def may_rely_on_torch(otherwise: str) -> bool:
    """Whether torch is a version that we know. If not, a warning says what is lost: `otherwise`."""
    if knows_torch():
        return True
    if may_hook("torch"):
        faults.note(
            f"{_named('torch')} is not known to this stepwatch, which knows versions up to "
            f"{_written(NEWEST_TORCH)}. {otherwise}"
        )
    return False


def _named(package: str) -> str:
    version = version_of(package)
    return f"{package} {_written(version)}" if version else f"this {package}"


def _written(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
