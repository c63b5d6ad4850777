"""stepwatch for the transformers Trainer."""

from __future__ import annotations

import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepwatch.api.trainer_recorder import TrainerRecorder
from stepwatch.instrument.patches import Patches
from stepwatch.instrument.transformers import watch_trainers

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError(
        f"stepwatch.transformers needs transformers ({error}). "
        "Install it with `pip install 'stepwatch[transformers]'`"
    ) from error

if TYPE_CHECKING:
    from stepwatch.api.reports import Report

__all__ = ["StepwatchCallback"]


class StepwatchCallback(TrainerCallback):  # type: ignore[misc]
    """Records each `train()`, `evaluate()` and `predict()` of the Trainer that has it."""

    def __new__(cls, *args: Any, **kwargs: Any) -> StepwatchCallback:
        # Here, since a copy needs it too. No event tells a callback that a call is about to begin.
        callback: StepwatchCallback = super().__new__(cls)
        watch_trainers(patches := Patches(), Trainer)
        weakref.finalize(callback, patches.undo)
        return callback

    def __init__(
        self, out: str | os.PathLike[str] | None = None, *, quiet: bool = False, **options: Any
    ) -> None:
        """The arguments are those of `stepwatch.profile()`."""
        self._recorder = TrainerRecorder(out, quiet, options)

    @property
    def out(self) -> Path:
        """The run folder."""
        return self._recorder.out

    def report(self, stage: str | None = None) -> Report:
        """On "train", "evaluate" or "predict". The default is training, with the others in it."""
        return self._recorder.report(stage)

    @property
    def _stepwatch_recorder(self) -> TrainerRecorder:
        return self._recorder
