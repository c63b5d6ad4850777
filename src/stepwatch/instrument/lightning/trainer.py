"""Turns what a Lightning Trainer does into stages, spans and events."""

import contextlib
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from stepwatch.instrument import trainer_stages, versions
from stepwatch.instrument.lightning.actions import LIGHTNING_PACKAGES, Timer, timer_for
from stepwatch.instrument.patches import AnyFunction, Patches
from stepwatch.instrument.torch import compiling
from stepwatch.instrument.trainer_stages import TrainerCall, timed
from stepwatch.record import faults
from stepwatch.record.native.core import core
from stepwatch.record.native.events import Event
from stepwatch.record.native.uncompiled import uncompiled, uncompiled_wrapper
from stepwatch.record.spans.span import MAX_NAMES, span
from stepwatch.store import rows
from stepwatch.store.records import SANITY_CHECK


class Timers(dict[str, Timer]):
    """The timer for each of Lightning's action names, made when it is first asked for."""

    def __init__(self, trainer: Any = None) -> None:
        self.trainer = trainer

    @uncompiled
    def __missing__(self, name: str) -> Timer:
        if not isinstance(name, str):
            raise TypeError(f"an action's name must be a string, not {type(name).__name__}")
        timer: Timer = span(name)
        with faults.contained("naming Lightning's hooks"):
            timer = timer_for(name, self.trainer)
        if len(self) < MAX_NAMES:
            self[name] = timer
        return timer


def watch_stage(patches: Patches, trainer: Any) -> Timers:
    """Record one call of fit, validate, test or predict, until `patches` are undone."""
    if not versions.may_hook(package_of(trainer) or "torch"):
        return Timers()
    name, model = trainer.state.fn.value, trainer.lightning_module
    is_fit = name == "fit"
    if is_fit and any(getattr(each, "_early_exit", False) for each in trainer.callbacks):
        name = "tune"
    validation = TrainerCall("run_validation", rows.VALIDATION, Event.VALIDATE)

    def sanity_check() -> Any:
        trainer_stages.enter_stage(own := Patches(), SANITY_CHECK, "lightning", False, model)
        return _ending_with(own.undo)

    def evaluation(loop: Any) -> Any:
        if loop.trainer is not trainer:
            return None
        return sanity_check() if trainer.sanity_checking else validation

    def loop_of(running: Any) -> Any:
        return _ending_with(trainer_stages.end_loop) if running is trainer else None

    def writing(kind: type, method: str, logger: Any) -> TrainerCall | None:
        is_own = type(logger) is kind  # and not a subclass's, which has a wrapper too
        return TrainerCall(f"[Logger]{kind.__name__}.{method}", rows.HOOKS) if is_own else None

    trainer_stages.enter_stage(patches, name, "lightning", is_fit, model)
    patches.wrap(type(trainer), "_run_stage", timed(loop_of))
    if is_fit:
        patches.wrap(type(trainer.fit_loop.epoch_loop.val_loop), "run", timed(evaluation))
    if not _names_its_saves(type(trainer)):
        saving = timer_for("save_checkpoint", trainer)
        patches.wrap(
            type(trainer), "save_checkpoint", timed(lambda x: saving if x is trainer else None)
        )
    for kind in dict.fromkeys(map(type, trainer.loggers)):
        for method in ("log_metrics", "save"):
            patches.wrap(kind, method, timed(functools.partial(writing, kind, method)))
    return Timers(trainer)


def _names_its_saves(trainer_type: type) -> bool:
    """Whether it tells its profiler of a checkpoint, which Lightning 2.2 does not."""
    methods = (inspect.unwrap(vars(x).get("save_checkpoint", object)) for x in trainer_type.__mro__)
    return any("profiler" in x.__code__.co_names for x in methods if inspect.isfunction(x))


def install(patches: Patches) -> None:
    for package in LIGHTNING_PACKAGES:
        patches.after_import(f"{package}.trainer.trainer", _lightning)


def _lightning(patches: Patches, module: ModuleType) -> None:
    """Record the stages of Trainers that were not given a StepwatchProfiler."""

    def watching(trainer: Any) -> Any:
        def put_back() -> None:
            if type(trainer.profiler) is _ProfilerProxy:
                trainer.profiler = theirs

        own, theirs = Patches(), trainer.profiler
        with faults.contained("watching Lightning"):
            trainer.profiler = _ProfilerProxy(theirs, watch_stage(own, trainer))
        own.on_undo(put_back)
        return _ending_with(own.undo)

    def run(trainer: Any) -> Any:
        profiler_type = type(trainer.profiler)
        is_ours = profiler_type is _ProfilerProxy or hasattr(profiler_type, "_watches_its_trainer")
        # One that another's callback runs is that callback's time.
        is_wanted = core.is_recording() and not is_ours and not trainer_stages.current_stage()
        return watching(trainer) if is_wanted else None

    patches.wrap(module.Trainer, "_run", timed(run))


def _ending_with(call: Callable[[], None]) -> contextlib.ExitStack:
    ending = contextlib.ExitStack()
    ending.callback(call)
    return ending


def package_of(trainer: Any) -> str | None:
    modules = [each.__module__ for each in type(trainer).__mro__]
    return next((x for x in LIGHTNING_PACKAGES if f"{x}.trainer.trainer" in modules), None)


def on_failure(patches: Patches, trainer: Any, call: Callable[[BaseException], None]) -> None:
    """Have `call` told of an exception, Ctrl-C or SIGTERM, of which no profiler hears."""

    def wrap(original: AnyFunction) -> AnyFunction:
        @functools.wraps(original)
        def on_exception(failed: Any, exception: BaseException) -> None:
            try:
                original(failed, exception)  # first, as it may save a checkpoint
            finally:
                if failed is trainer or failed is trainer.strategy:
                    call(exception)

        return on_exception

    calls = sys.modules[f"{package_of(trainer)}.trainer.call"]
    if hasattr(calls, "_interrupt"):
        patches.wrap(calls, "_interrupt", wrap)
    else:  # Lightning 2.2 tells the strategy after the callbacks
        patches.wrap(type(trainer.strategy), "on_exception", wrap)
    if hasattr(trainer.strategy.launcher, "_wrapping_function"):  # which has no such handling
        from multiprocessing.util import Finalize  # which Lightning has loaded by now

        at_exit = Finalize(None, lambda: call(sys.exc_info()[1] or SystemExit(1)), exitpriority=0)
        patches.on_undo(at_exit.cancel)


class _ProfilerProxy:
    """Stands in for the Trainer's own profiler, and passes everything on to it."""

    def __init__(self, theirs: Any, timers: Timers) -> None:
        is_idle = type(theirs).__name__ == "PassThroughProfiler"
        vars(self).update(_theirs=theirs, _timers=timers, _is_idle=is_idle)

    @uncompiled_wrapper
    def profile(self, action_name: str) -> Any:
        if compiling.is_on():
            return self._theirs.profile(action_name)
        return self._timers[action_name] if self._is_idle else self._both(action_name)

    @contextlib.contextmanager
    def _both(self, name: str) -> Iterator[Any]:
        with self._timers[name], self._theirs.profile(name) as given:
            yield given

    @uncompiled_wrapper
    def start(self, action_name: str) -> None:
        self._theirs.start(action_name)
        if not compiling.is_on():
            self._timers[action_name].__enter__()

    @uncompiled_wrapper
    def stop(self, action_name: str) -> None:
        if not compiling.is_on():
            self._timers[action_name].__exit__(None, None, None)
        self._theirs.stop(action_name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._theirs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._theirs, name, value)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Pickle as the Trainer's own profiler, so that a copy holds nothing of ours."""
        return operator.getitem, ([self._theirs], 0)
