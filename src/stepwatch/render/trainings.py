"""The words for a training's settings and its top finding, in the terminal and on the page."""

from collections.abc import Iterable

from stepwatch.analysis.schema.parts import Training
from stepwatch.render.wording import title_of


def settings_in_words(training: Training, names: Iterable[str]) -> str:
    """These of its settings, as in "lr=0.001, batch_size=64"."""
    values = ((name, training.settings[name]) for name in names if name in training.settings)
    return ", ".join(f"{name}={x:.3g}" if type(x) is float else f"{name}={x}" for name, x in values)


def top_finding_of(training: Training) -> str:
    return title_of(training.findings[0], "its loop") if training.findings else ""
