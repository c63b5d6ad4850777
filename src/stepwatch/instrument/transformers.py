"""Turns what the transformers Trainer does into stages, spans and events.

Callbacks hear of no fetch, no start of an evaluation and no exception, so methods are wrapped.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from stepwatch.instrument import trainer_stages, versions
from stepwatch.instrument.patches import AnyFunction, Patches
from stepwatch.instrument.trainer_stages import TrainerCall, timed
from stepwatch.record import facts, faults
from stepwatch.record.native.core import core
from stepwatch.record.native.events import Event
from stepwatch.record.steps.batches import look_into
from stepwatch.record.steps.tokens import TokenTally, fetched_tokens
from stepwatch.store import rows
from stepwatch.store.records import Note
from stepwatch.system.attributes import defined, stored

_CALLS = {
    "get_batch_samples": (rows.DATA, Event.LOAD),
    "training_step": (rows.FORWARD, Event.BATCH),
    "_clip_grad_norm": (rows.OTHER, Event.PART),
    "_save_checkpoint": (rows.CHECKPOINT, Event.PART),
    "log": (rows.HOOKS, Event.PART),
}

# What the report says where a Trainer lacks one. Clipping is in the same phase without its span.
_IF_MISSING = {
    "get_batch_samples": "This Trainer has no get_batch_samples(), so data is the DataLoader's "
    "time alone, and a batch's copy to the device counts as other.",
    "_clip_grad_norm": None,
}

# TRL's online trainers make each batch inside `training_step`, where it would pass for forward.
_CALLS_OF_TRL = {
    "_generate_and_score_completions": (rows.OTHER, Event.PART),
    "_generate_single_turn": (rows.ROLLOUT, Event.PART),  # which may ask vLLM, and not `generate`
    "_calculate_rewards": (rows.OTHER, Event.PART),
    "_get_per_token_logps_and_entropies": (rows.FORWARD, Event.PART),
}

_shared = Patches()  # for recordings and callbacks alike, since the order of the two matters
_users: set[Patches] = set()
_watched: list[Any] = []


def install(patches: Patches) -> None:
    def transformers(patches: Patches, module: ModuleType) -> None:
        watch_trainers(patches, module.Trainer)

    patches.after_import("transformers.trainer", transformers)


def watch_trainers(patches: Patches, trainer_type: type) -> None:
    """Make each `train()`, `evaluate()` and `predict()` a stage, until `patches` are undone."""

    def undo() -> None:
        _users.discard(patches)
        if not _users:
            _shared.undo()

    if not _users:
        for name in ("train", "evaluate", "predict"):
            _shared.wrap(trainer_type, name, timed(functools.partial(_entering, name)))
    _users.add(patches)
    patches.on_undo(undo)


def _entering(name: str, trainer: Any) -> Any:
    """What one of those three runs in: a new stage, a validation within one, or nothing."""
    if any(each is trainer for each in _watched):
        if name == "train" or not trainer.is_in_train:
            return None
        return TrainerCall(f"[Trainer]{name}", rows.VALIDATION, Event.VALIDATE)
    callbacks = trainer.callback_handler.callbacks
    recorders = [
        x._stepwatch_recorder for x in callbacks if hasattr(type(x), "_stepwatch_recorder")
    ]
    recorders = [each for each in recorders if not each.is_running]
    # One that another's callback runs is that callback's time.
    is_wanted = recorders or (core.is_recording() and not trainer_stages.current_stage())
    return _stage(name, trainer, recorders) if is_wanted else None


@contextlib.contextmanager
def _stage(name: str, trainer: Any, recorders: list[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for recorder in recorders:
            stack.enter_context(recorder.recording(name))
        stack.callback((patches := Patches()).undo)
        if core.is_recording() and versions.may_hook("transformers"):
            with faults.contained("watching transformers"):
                _watch_stage(patches, name, trainer)
        yield


def _watch_stage(patches: Patches, name: str, trainer: Any) -> None:
    trains, owner = name == "train", type(trainer)
    _watched.append(trainer)
    patches.on_undo(lambda: _watched.pop())
    trainer_stages.enter_stage(patches, name, "transformers", trains, trainer.model)

    def wrap(method: str, action: Callable[[], Any]) -> None:
        if hasattr(owner, method):
            patches.wrap(owner, method, timed(lambda each: action() if each is trainer else None))
            return
        usual = f"This Trainer has no {method}(), so that time is in another phase."
        if text := _IF_MISSING.get(method, usual):
            facts.add(Note(text))

    calls = _CALLS | {
        "prediction_step": (rows.FORWARD, Event.EXTRA_BATCH if trains else Event.BATCH)
    }
    if trains:
        calls |= {name: call for name, call in _CALLS_OF_TRL.items() if hasattr(owner, name)}
        calls["_evaluate"] = rows.VALIDATION, Event.VALIDATE  # for an evaluate() of the user's own
        _count_tokens(patches, owner)
    else:
        del calls["get_batch_samples"]
    for method, (phase, code) in calls.items():
        label = f"[Trainer]{method.lstrip('_').replace('evaluate', 'evaluation')}"
        wrap(method, functools.partial(TrainerCall, label, phase, code))
    _watch_callbacks(patches, trainer.callback_handler)
    if hasattr(owner, "_finalize_training"):
        wrap("_finalize_training", trainer_stages.end_loop)
    elif trains:
        _end_after_last_epoch(patches, trainer)


def _end_after_last_epoch(patches: Patches, trainer: Any) -> None:
    """Mark the loop's end for an older Trainer, which goes straight on to load a model, say."""
    has_ended_epoch = False

    def note_event(handler: Any, event: str, *args: Any, **kwargs: Any) -> None:
        nonlocal has_ended_epoch
        if handler is trainer.callback_handler and event in ("on_epoch_begin", "on_epoch_end"):
            has_ended_epoch = event == "on_epoch_end"

    @contextlib.contextmanager
    def ending() -> Iterator[None]:
        yield
        with faults.contained("following the trainer"):
            is_last = (trainer.state.epoch or 0) >= trainer.state.num_train_epochs
            if is_last or trainer.control.should_training_stop:
                trainer_stages.end_loop()

    def after_epoch(each: Any) -> Any:
        return ending() if each is trainer and has_ended_epoch else None

    handlers = sys.modules["transformers.trainer_callback"].CallbackHandler
    patches.before(handlers, "call_event", note_event)
    patches.wrap(type(trainer), "_maybe_log_save_evaluate", timed(after_epoch))


def _watch_callbacks(patches: Patches, handler: Any) -> None:
    """Time each hook that a callback overrides, and mark the optimizer's updates."""
    base = sys.modules["transformers.trainer_callback"].TrainerCallback

    @faults.guarded("timing callbacks")
    def action_for(callback: Any, event: str, seen: dict[str, int]) -> TrainerCall | None:
        name = type(callback).__name__
        number = seen[name] = seen.get(name, 0) + 1
        is_inherited = defined(type(callback), event) is vars(base).get(event, base)
        if is_inherited and event not in stored(callback):
            return None
        return TrainerCall(trainer_stages.callback_action(name, number, event), rows.HOOKS)

    def in_turn(event: str) -> Iterator[Any]:
        seen: dict[str, int] = {}
        for callback in handler.callbacks:
            with action_for(callback, event, seen) or contextlib.nullcontext():
                yield callback

    def wrap(original: AnyFunction) -> AnyFunction:
        @functools.wraps(original)
        def call_event(self: Any, event: str, *args: Any, **kwargs: Any) -> Any:
            if self is not handler:
                return original(self, event, *args, **kwargs)
            # The Trainer counts an update even where a scaler skips it, or torch doesn't see it.
            if event == "on_optimizer_step":
                core.mark(Event.OPTIMIZER_END)
            with contextlib.closing(in_turn(event)) as callbacks:  # type: ignore[type-var]
                control = original(
                    _HandlerWithCallbacks(handler, callbacks), event, *args, **kwargs
                )
            if event == "on_pre_optimizer_step":
                core.mark(Event.OPTIMIZER)
            return control

        return call_event

    patches.wrap(sys.modules["transformers.trainer_callback"].CallbackHandler, "call_event", wrap)


class _HandlerWithCallbacks:
    """Stands in for a `CallbackHandler`, with other callbacks than its own."""

    def __init__(self, handler: Any, callbacks: Iterator[Any]) -> None:
        self._handler, self.callbacks = handler, callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handler, name)


def _count_tokens(patches: Patches, owner: type) -> None:
    tally = TokenTally()

    @faults.guarded("counting tokens")
    def count(trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> None:
        held: Any = inputs if issubclass(type(inputs), dict) else look_into(inputs)
        ids = dict.get(held, "input_ids") if issubclass(type(held), dict) else None
        if type(array := look_into(ids)) is tuple:
            tally.add(math.prod(array[0]))

    patches.before(owner, "training_step", count)
    patches.on_undo(tally.write)
    fetched_tokens.is_counted_elsewhere = True
    patches.on_undo(lambda: setattr(fetched_tokens, "is_counted_elsewhere", False))
