"""Checks the options of a run."""

from collections.abc import Iterable

from stepwatch._errors import InputError
from stepwatch.store.records import Settings, WindowSettings, storable

MAX_SAMPLE_RATE = 1000
MIN_SAMPLE_RATE = 0.1


def check_settings(
    sample_rate: float | None, functions: str | Iterable[str], windows: WindowSettings
) -> Settings:
    if sample_rate is not None and not (
        isinstance(sample_rate, int | float)
        and not isinstance(sample_rate, bool)
        and (sample_rate == 0 or MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE)
    ):
        raise InputError(
            f"the sample rate can't be {sample_rate!r}. Give {MIN_SAMPLE_RATE} to "
            f"{MAX_SAMPLE_RATE} samples a second, or 0 for none"
        )
    names = list(functions) if _is_collection(functions) else [functions]
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(f"functions to profile are chosen by span names, not by {functions!r}")
    return Settings(
        sample_rate=None if sample_rate is None else float(sample_rate),
        functions=[storable(str(name)) for name in dict.fromkeys(names)],
        windows=windows,
    )


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)
