"""What each of the names that Lightning gives its profiler stands for."""

import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any, Final

from stepwatch.instrument.trainer_stages import TrainerCall, callback_action
from stepwatch.record.native.events import Event
from stepwatch.record.native.uncompiled import uncompiled, uncompiled_wrapper
from stepwatch.record.spans.span import span
from stepwatch.store import rows
from stepwatch.system.attributes import defined, stored

Timer = AbstractContextManager[Any]

LIGHTNING_PACKAGES: Final = ("lightning.pytorch", "pytorch_lightning")
EVALUATION_STEPS: Final = ("validation_step", "test_step", "predict_step")
FETCHES: Final = ("train_dataloader_next", "val_next", "test_next", "predict_next")

_BARE = {
    "run_training_epoch": (rows.OTHER, Event.PART),  # a tuner runs it inside a hook
    "run_training_batch": (rows.OTHER, Event.BATCH),
    "optimizer_step": (rows.OPTIMIZER, Event.PART),
    "save_checkpoint": (rows.CHECKPOINT, Event.PART),
}
_PHASES = {
    "[Strategy]batch_to_device": rows.DATA,
    "[Strategy]training_step": rows.FORWARD,
    "[Strategy]backward": rows.BACKWARD,
    "[LightningModule]optimizer_step": rows.OPTIMIZER,
    "[LightningModule]optimizer_zero_grad": rows.OTHER,
    "[LightningModule]configure_gradient_clipping": rows.OTHER,
}
_HAVE_NO_PHASE = ("lr_scheduler_step", "transfer_batch_to_device", "train_dataloader")
_OWNERS = ("[Callback]", "[LightningModule]", "[LightningDataModule]", "[Strategy]")


def split_name(name: str) -> tuple[str, str, str]:
    """Split an action's name into the kind of owner, the owner (with any dots) and the hook."""
    kind = next((each for each in _OWNERS if name.startswith(each)), "")
    owner, _, hook = name.removeprefix(kind).rpartition(".")
    return kind, owner, hook


def timer_for(name: str, trainer: Any) -> Timer:
    """The context manager that times one of Lightning's actions, in the right phase."""
    kind, owner, hook = split_name(name)
    if name in _BARE:
        return TrainerCall(name, *_BARE[name])
    if owner.startswith("[") and hook in FETCHES:
        return TrainerCall(name, rows.DATA, Event.LOAD)
    if not kind or trainer is None:
        return _UsersAction(name)
    if kind == "[Strategy]" and hook in ("training_step", *EVALUATION_STEPS):
        return _step(name, hook, trainer)
    if kind + hook in _PHASES:
        return TrainerCall(name, _PHASES[kind + hook])
    if kind == "[Strategy]" or hook in _HAVE_NO_PHASE:
        return span(name)
    if kind == "[Callback]":
        return _of_callbacks(owner, hook, trainer)
    holder = trainer.datamodule if kind == "[LightningDataModule]" else trainer.lightning_module
    return _hook(name, holder, hook)


def _step(name: str, hook: str, trainer: Any) -> Timer:
    """A timer for a step, with a span for the module's method, which Lightning does not name."""
    inner = span(f"[LightningModule]{type(trainer.lightning_module).__name__}.{hook}")
    if hook == "training_step":
        return _Nested(TrainerCall(name, rows.FORWARD), inner)
    is_extra = trainer.state.fn == "fit"
    return _Nested(
        TrainerCall(name, rows.FORWARD, Event.EXTRA_BATCH if is_extra else Event.BATCH), inner
    )


def _hook(name: str, holder: Any, hook: str) -> Timer:
    """A timer for a hook. Most are Lightning's empty ones, and get a span but no event."""
    module = "" if hook in stored(holder) else _module_of(defined(type(holder), hook))
    is_empty = module.endswith((".core.hooks", ".callbacks.callback")) and "lightning" in module
    return span(name) if is_empty else TrainerCall(name, rows.HOOKS)


def _of_callbacks(key: str, hook: str, trainer: Any) -> Timer:
    alike = [each for each in trainer.callbacks if _has_key(each, key)] or [None]
    timers = [
        _hook(callback_action(key, number, hook), callback, hook)
        for number, callback in enumerate(alike, 1)
    ]
    return timers[0] if len(timers) == 1 else _InTurn(timers)


def _has_key(callback: Any, key: str) -> bool:
    """Whether that is the callback's `state_key`. A property of the script's own is not called."""
    found = defined(type(callback), "state_key")
    if type(found) is str:
        return found == key
    module = _module_of(found.fget if type(found) is property else None)
    return module.startswith(LIGHTNING_PACKAGES) and callback.state_key == key


def _module_of(function: object) -> str:
    return function.__module__ or "" if type(function) is FunctionType else ""


class _Nested:
    """Two timers, one inside the other."""

    __slots__ = ("_inner", "_outer")

    def __init__(self, outer: Timer, inner: Timer) -> None:
        self._outer, self._inner = outer, inner

    def __enter__(self) -> Any:
        name = self._outer.__enter__()
        self._inner.__enter__()
        return name

    def __exit__(self, kind: Any = None, error: Any = None, traceback: Any = None) -> None:
        self._inner.__exit__(kind, error, traceback)
        self._outer.__exit__(kind, error, traceback)


class _InTurn:
    """The timers of callbacks that share a key, which Lightning always calls one after another."""

    def __init__(self, timers: list[Timer]) -> None:
        self._next: Callable[[], Timer] = itertools.cycle(timers).__next__
        self._open: list[Timer] = []

    def __enter__(self) -> Any:
        self._open.append(timer := self._next())
        return timer.__enter__()

    def __exit__(self, kind: Any = None, error: Any = None, traceback: Any = None) -> None:
        if self._open:
            self._open.pop().__exit__(kind, error, traceback)


class _UsersAction:
    """The timer for a name of the script's own, as a context manager or a decorator."""

    def __init__(self, name: str) -> None:
        self._name = name

    @uncompiled
    def __enter__(self) -> str:
        span(self._name).__enter__()
        return self._name

    @uncompiled
    def __exit__(self, *exception: object) -> None:
        span(self._name).__exit__()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return decorated(function, span, self._name)


def decorated(
    function: Callable[..., Any], timer_of: Callable[[str], Timer], name: str
) -> Callable[..., Any]:
    """Wrap a function in a timer, which is looked up at each call, as compiled code needs."""

    @functools.wraps(function)
    @uncompiled_wrapper
    def call(*args: Any, **kwargs: Any) -> Any:
        with timer_of(name):
            return function(*args, **kwargs)

    return call
