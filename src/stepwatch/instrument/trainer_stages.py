"""What the hooks for Lightning and for transformers share: stages, and timed actions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from stepwatch.instrument.patches import AnyFunction, Patches, Wrap
from stepwatch.record import faults
from stepwatch.record.native.core import core
from stepwatch.record.native.events import END_OF, RAISED, Event, Guide
from stepwatch.record.native.uncompiled import uncompiled, uncompiled_wrapper
from stepwatch.record.spans.span import span
from stepwatch.store.records import Stage

_mark = core.mark


class TrainerCall:
    """A span that is also one of the trainer's calls. As in Lightning, `with` gives its name."""

    __slots__ = ("_code", "_name", "_phase", "_span")

    def __init__(self, name: str, phase: int, code: int = Event.PART) -> None:
        self._name, self._span, self._phase, self._code = name, span(name), phase, code

    @uncompiled
    def __enter__(self) -> str:
        _mark(self._code, self._phase)
        self._span.__enter__()
        return self._name

    @uncompiled
    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        self._span.__exit__()
        _mark(END_OF[self._code], RAISED if kind else self._phase)


def callback_action(key: str, number: int, hook: str) -> str:
    """The name of the span for a callback's hook. `number` counts those of one key, from 1."""
    return f"[Callback]{key}{f'#{number}' * (number > 1)}.{hook}"


def timed(action_of: Callable[[Any], Any]) -> Wrap:
    """A wrapper that runs a method in the context manager, if any, that `action_of(self)` gives."""

    guarded_action_of = faults.guarded("following the trainer")(action_of)

    def wrap(original: AnyFunction) -> AnyFunction:
        @functools.wraps(original)
        @uncompiled_wrapper
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if (action := guarded_action_of(self)) is None:
                return original(self, *args, **kwargs)
            with action:
                return original(self, *args, **kwargs)

        return call

    return wrap


class _OpenStage(NamedTuple):
    """A stage that a trainer is in, such as fit or test."""

    name: str
    trainer: str
    guide: int
    model: Any


_stages: list[_OpenStage] = []  # they nest, as a sanity check does in a fit
_recorders: list[Callable[[Stage], None]] = []  # one, while this process records


def enter_stage(patches: Patches, name: str, trainer: str, trains: bool, model: Any) -> None:
    """Begin a stage, which lasts until `patches` are undone."""
    stage = _OpenStage(name, trainer, Guide.TRAINING if trains else Guide.EVALUATION, model)

    def leave() -> None:
        _stages[:] = [each for each in _stages if each is not stage]
        _announce()

    _stages.append(stage)
    patches.on_undo(leave)
    _announce()


def end_loop() -> None:
    """Mark the loop's end, so that what the trainer does next is no part of the last step."""
    _mark(Event.STAGE, _stages[-1].guide if _stages else Guide.NOBODY)


def current_stage() -> str | None:
    return _stages[-1].name if _stages else None


def models_in_training() -> list[Any]:
    return [each.model for each in _stages]


@faults.guarded("recording stages")
def _announce() -> None:
    now_ns = core.now_ns()
    end_loop()
    for record_stage in _recorders:
        record_stage(Stage(now_ns, *(_stages[-1][:2] if _stages else ())))


def install(patches: Patches, record_stage: Callable[[Stage], None]) -> None:
    _recorders[:] = [record_stage]
    patches.on_undo(_recorders.clear)
