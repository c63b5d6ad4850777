"""The profiler that gives stepwatch's full report under Lightning."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepwatch.api.trainer_recorder import TrainerRecorder
from stepwatch.instrument import trainer_stages
from stepwatch.instrument.lightning.trainer import Timers, watch_stage
from stepwatch.instrument.torch import compiling
from stepwatch.lightning._base import Profiler
from stepwatch.record import faults
from stepwatch.record.native.uncompiled import uncompiled, uncompiled_wrapper
from stepwatch.store.rows import PHASES

if TYPE_CHECKING:
    from stepwatch.api.reports import Report
    from stepwatch.record.steps.live_totals import Meter

_TIMES = frozenset(f"stepwatch/{name}_s" for name in (*PHASES, "step"))


class StepwatchProfiler(Profiler):
    """Records each stage into one run folder, and prints its report when it ends."""

    _watches_its_trainer = True

    def __init__(
        self,
        out: str | Path | None = None,
        *,
        quiet: bool = False,
        log_phases: bool = False,
        sample_rate: float | None = None,
        operators: bool = False,
        schedule: str | Callable[[int], object] | None = None,
        **options: Any,
    ) -> None:
        """With `log_phases`, the Trainer's loggers get phase times every `log_every_n_steps`.

        The other arguments are those of `stepwatch.profile()`. `operators` takes one window in each
        stage, and `schedule` may be text, as on the command line.
        """
        super().__init__()
        options |= {"sample_rate": sample_rate, "operators": operators, "schedule": schedule}
        self._recorder, self._logs_phases = TrainerRecorder(out, quiet, options), log_phases
        self._error: BaseException | None = None

    @functools.cached_property
    def _timers(self) -> Timers:
        """Those of the stage in progress. A copy starts with new ones."""
        return Timers()

    @property
    def out(self) -> Path:
        """The run folder."""
        return self._recorder.out

    def report(self, stage: str | None = None) -> Report:
        """On one stage, such as "test". The default is the fit, with the others in it."""
        return self._recorder.report(stage)

    def summary(self) -> str:
        """The report on the latest stage."""
        try:
            return str(self.report(self._stage))
        except ValueError:  # nothing was recorded
            return ""

    @uncompiled_wrapper
    def profile(self, action_name: str) -> contextlib.AbstractContextManager[Any]:
        if compiling.is_on():
            return contextlib.nullcontext(action_name)
        return self._timers[action_name]

    @uncompiled_wrapper
    def start(self, action_name: str) -> None:
        if not compiling.is_on():
            self._timers[action_name].__enter__()

    @uncompiled_wrapper
    def stop(self, action_name: str) -> None:
        if not compiling.is_on():
            self._timers[action_name].__exit__(None, None, None)

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        trainer = self._running_trainer()
        if self._recorder.is_running and trainer and self._timers.trainer not in (None, trainer):
            self._timers = _WithInner(self._timers, trainer)
            return
        self._undo_patches()
        self._recorder.begin()
        super().setup(stage, local_rank)
        if self._patches and trainer:
            with faults.contained("watching Lightning"):
                self._timers = watch_stage(self._patches, trainer)
                self._stage = trainer_stages.current_stage()
                if self._logs_phases and self._stage == "fit" and (meter := self._recorder.meter()):
                    batch = self._timers["run_training_batch"]
                    self._timers["run_training_batch"] = _Logging(batch, trainer, meter)
        else:
            self._stage = None

    def describe(self) -> None:
        if self._error or not (isinstance(self._timers, _WithInner) and self._timers.is_inside):
            self.teardown(self._stage)

    def teardown(self, stage: str | None = None) -> None:
        super().teardown(stage)
        error, self._error, self._timers = self._error, None, Timers()
        self._recorder.end(self._stage, error)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"_error": None}
        state.pop("_timers", None)
        return state

    def _on_failure(self, error: BaseException) -> None:
        self._error = error
        super()._on_failure(error)


class _WithInner(Timers):
    """The timers while a callback runs a Trainer of its own with this profiler.

    The inner Trainer's actions are not timed, so that its time is the callback's.
    """

    def __init__(self, outer: Timers, inner: Any) -> None:
        super().__init__(outer.trainer)
        self._outer: Timers = outer._outer if isinstance(outer, _WithInner) else outer
        self._inner = inner

    @property
    def is_inside(self) -> bool:
        return bool(self._inner.state.status == "running")

    def __missing__(self, name: str) -> Any:
        return contextlib.nullcontext(name) if self.is_inside else self._outer[name]


class _Logging:
    """A training batch's timer, which also gives the Trainer's loggers the phase times."""

    def __init__(self, batch: Any, trainer: Any, meter: Meter) -> None:
        self._batch, self._trainer, self._meter = batch, trainer, meter
        self._batches = 0
        self._is_on = bool(trainer.loggers and trainer.log_every_n_steps and trainer.is_global_zero)

    @uncompiled
    def __enter__(self) -> Any:
        if self._is_on and self._batches % self._trainer.log_every_n_steps == 0:
            self._is_on = False
            with faults.contained("logging phase times"):
                self._log()
                self._is_on = True
        self._batches += 1
        return self._batch.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._batch.__exit__(*exception)

    def _log(self) -> None:
        self._meter.catch_up()
        if times := {name: x for name, x in self._meter.read().items() if name in _TIMES}:
            # The step that Lightning has just logged its own at. Some loggers drop an earlier one.
            step = self._trainer.fit_loop.epoch_loop._batches_that_stepped - 1
            for logger in self._trainer.loggers:
                logger.log_metrics(times, step=max(0, step))
