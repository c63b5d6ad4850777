"""Opens and closes one recording's windows, on the training thread, at the edges of steps."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stepwatch._units import counted
from stepwatch.attach import kineto as torch_state
from stepwatch.attach.annotations import Annotations
from stepwatch.attach.kineto import Kineto
from stepwatch.attach.module_hooks import ModulePaths, annotate_modules
from stepwatch.record import faults
from stepwatch.record.core import core
from stepwatch.record.counting import Counts, counts
from stepwatch.record.events import Event
from stepwatch.store.records import Trigger, WindowSettings
from stepwatch.windows.actions import NONE, SAVE, TRANSITIONS, WARMUP, Action, Schedule
from stepwatch.windows.caps import Caps
from stepwatch.windows.delivery import Delivery, Taken
from stepwatch.windows.plans import Answer, Chosen, Scheduled, ends_a_cycle
from stepwatch.windows.slowdown import SlowdownWatch

if TYPE_CHECKING:
    from stepwatch.windows.journal import Journal

_FIRST_WARMUP_STEP, _CHOSEN_STEPS = 4, 3


@dataclass
class _Open:
    trigger: Trigger
    since_ns: int
    chosen: Chosen | None
    answers: list[Answer] = field(default_factory=list)
    annotations: Annotations | None = None  # once it records
    first_step: int = 0
    started_ns: int = 0
    at_start: Counts | None = None


class Controller:
    def __init__(
        self,
        settings: WindowSettings,
        scheduled: Scheduled,
        kineto: Kineto,
        journal: Journal,
        delivery: Delivery,
        origin: Counts,
    ) -> None:
        self._settings, self._scheduled, self._kineto = settings, scheduled, kineto
        self._journal, self._delivery = journal, delivery
        self._origin = self._at_edge = origin
        self._caps, self._paths = Caps(settings), ModulePaths()
        self._action, self._step, self._edge_ns = NONE, -1, 0
        self._open: _Open | None = None
        self._scheduled_windows = 0
        self._is_over = self._was_disturbed = self._is_stalling = False
        self._slowdown = SlowdownWatch() if settings.capture_on_slowdown else None
        self.waiting = deque[Chosen]()  # added to by any thread
        if settings.operators == "window" or self._slowdown:
            self.waiting.append(Chosen("operators", _FIRST_WARMUP_STEP, _CHOSEN_STEPS))

    @property
    def steps_to_alarm(self) -> int | None:
        """How many edges may pass before `on_edge` has something to do."""
        if self._is_over:
            return None
        if self._open or self._slowdown or self._kineto.user is self:
            return 1
        step = counts().steps_since(self._origin)
        due = [self._scheduled.next_busy(step + 1), *(each.at_step for each in list(self.waiting))]
        return min((max(1, each - step) for each in due if each is not None), default=None)

    @property
    def is_overdue(self) -> bool:
        """From any thread: whether the window should end before its step does."""
        window = self._open
        return bool(window and (self._kineto.was_taken_over or self._cap_reached(window)))

    def on_edge(self) -> None:
        if self._is_over or not self._may_switch():
            return
        now, now_ns = counts(), core.now_ns()
        step = now.steps_since(self._origin)
        is_first_mark = now.marked > self._origin.marked == self._at_edge.marked
        if is_first_mark and self._step > 0 and self._open:
            with self._stall():
                self._close(
                    save=False, reason="the first step() set the count back", is_early=False
                )
        elif step == self._step and not (is_first_mark and step):
            return
        watch = None if self._open or self._was_disturbed or self._step < 0 else self._slowdown
        if watch and watch.has_slowed(now_ns - self._edge_ns, now_ns):
            self.waiting.append(Chosen("slowdown", step, _CHOSEN_STEPS))
        self._was_disturbed = bool(self._open)
        self._advance(step, ends_a_cycle(self._at_edge, now))
        self._step, self._at_edge, self._edge_ns = step, now, now_ns

    def end_if_overdue(self) -> None:
        window = self._open
        if window and self._may_switch() and (reason := self._reason_to_end(window, 0)):
            self.step_aside(reason)

    def step_aside(self, reason: str) -> None:
        with self._stall():
            if self._open:
                self._close(save=True, reason=reason, is_step_whole=False)
            elif self._kineto.user is self:
                self._kineto.release(None)

    def finish(self) -> None:
        self._is_over = True
        with self._stall():
            if self._kineto.user is self and not self._kineto.is_mine:
                if self._open and self._open.annotations:
                    self._open.annotations.patches.undo()
                self._give_up(
                    self._open, "profiling was stopped from another thread", was_open=True
                )
            elif self._open:
                is_whole = counts().backwards > self._at_edge.backwards
                self._apply(None, self._step, is_step_whole=is_whole)
            elif self._kineto.user is self:
                self._kineto.release(None)
            self._account_for_the_rest()
            self._delivery.finish()

    def abort(self) -> None:
        """After a fault of ours: leave nothing switched on."""
        self._is_over, window, self._open = True, self._open, None
        try:
            if window and window.annotations:
                window.annotations.close()
        finally:
            if self._kineto.user is self and self._kineto.is_mine:
                self._kineto.release(None)
            self._delivery.is_recording = False
            self._give_up(window, "of an error", was_open=True)

    def forget_in_fork(self) -> None:
        self._is_over = True
        if self._open and self._open.annotations:
            self._open.annotations.close()

    def _may_switch(self) -> bool:
        is_anothers = self._kineto.user is self and not self._kineto.is_mine
        return "torch" in sys.modules and not is_anothers and torch_state.is_safe_to_switch()

    # From one action to the next

    def _advance(self, step: int, is_cycle_over: bool) -> None:
        window = self._open
        if window and window.annotations:
            window.annotations.end_step()
        elif not window and self._kineto.user is self:
            self._kineto.release(None)
        recorded = step - window.first_step if window and window.annotations else 0
        chosen_action = None
        if window and window.chosen:
            limit = self._settings.max_window_steps
            chosen_action = window.chosen.action_after(self._action, recorded, is_cycle_over, limit)
        is_ending = self._action is SAVE or chosen_action is NONE
        if window and (reason := self._reason_to_end(window, recorded, only_faults=is_ending)):
            with self._stall():
                self._close(save=True, reason=reason)
            window = None

        action, chosen = self._scheduled.action_at(step), None
        if window and window.chosen and action is not NONE:  # the user's schedule comes first
            if window.annotations:
                self._action = SAVE
            else:
                self.waiting.append(window.chosen)
                window.chosen, window.trigger = None, self._scheduled.trigger
                self._scheduled_windows += 1
        elif window and chosen_action:
            action = chosen_action
            if action is NONE:
                self._action = SAVE
        elif action is NONE and self._action in (NONE, SAVE) and (chosen := self._take_due(step)):
            action = WARMUP
        self._apply(action, step, chosen)
        if self._open and self._open.annotations:
            self._open.annotations.begin_step(step)

    def _apply(
        self,
        action: Action | None,
        step: int,
        chosen: Chosen | None = None,
        is_step_whole: bool = True,
    ) -> None:
        transition = TRANSITIONS[self._action, action]
        if any(transition):
            with self._stall():
                if transition.warning:
                    faults.warn(transition.warning)
                if transition.save or transition.discard:
                    reason = transition.warning.removesuffix(".")
                    if transition.discard and not reason:
                        reason = "profiling ended during its warm-up"
                    self._close(transition.save, reason, is_step_whole, is_early=False)
                if transition.prepare:
                    self._prepare(chosen)
                if transition.start and self._open:
                    self._start(self._open, step)
        self._action = action if action and self._open else NONE

    def _take_due(self, step: int) -> Chosen | None:
        chosen = next((each for each in list(self.waiting) if each.at_step <= step), None)
        if chosen:
            self.waiting.remove(chosen)
        return chosen

    def _prepare(self, chosen: Chosen | None) -> None:
        trigger = chosen.trigger if chosen else self._scheduled.trigger
        window = _Open(trigger, core.now_ns(), chosen)
        self._scheduled_windows += not chosen
        shapes = self._settings.record_shapes
        shapes = (
            trigger != "schedule" and not self._settings.emit_nvtx if shapes is None else shapes
        )
        if self._delivery.is_behind and self._is_endless(window):
            refusal: str | None = "earlier windows were still waiting for their handler"
        else:
            refusal = self._kineto.claim(self, self._settings, shapes)
        if refusal:
            self._give_up(window, refusal)
            return
        if missing := torch_state.unsupported(self._settings):
            self._journal.warn(
                f"this torch can't trace {', '.join(missing)}, so windows leave that out."
            )
        self._open = window
        self._journal.mark_open(window.since_ns)

    def _start(self, window: _Open, step: int) -> None:
        # A schedule that leaves no room for them answers requests with its own window.
        while not window.chosen and (due := self._take_due(step)):
            window.answers += due.answers
        self._delivery.is_recording = True
        self._kineto.start()
        window.first_step, window.at_start, window.started_ns = step, counts(), core.now_ns()
        self._caps.begin(window.started_ns)
        window.annotations = Annotations(for_nvtx=self._settings.emit_nvtx)
        window.annotations.install()
        with faults.contained("timing modules"):
            annotate_modules(window.annotations, self._paths)

    # Ending

    def _cap_reached(self, window: _Open, steps: int = 0) -> str | None:
        return self._caps.reached(core.now_ns(), steps) if window.annotations else None

    def _reason_to_end(self, window: _Open, steps: int, only_faults: bool = False) -> str | None:
        if self._kineto.was_taken_over:
            return "the script started its own profiler on another thread"
        if only_faults:
            return None
        if self._kineto.is_on_device and torch_state.device_stopped_early():
            return "the device's tracer had stopped, as when its buffers are full"
        return self._cap_reached(window, steps)

    def _close(
        self, save: bool, reason: str, is_step_whole: bool = True, is_early: bool = True
    ) -> None:
        window, self._open, self._action = self._open, None, NONE
        assert window
        ended_ns, now = core.now_ns(), counts()
        if window.annotations:
            window.annotations.close()
        save = save and bool(window.annotations) and not self._kineto.was_taken_over
        if is_early and not window.chosen:
            self._scheduled.is_sitting_out = True
        scratch = (
            tempfile.mkdtemp(prefix="stepwatch-") if save and not self._settings.emit_nvtx else None
        )
        raw = scratch and os.path.join(scratch, "trace.json")
        try:
            self._kineto.release(raw)
        finally:
            self._delivery.is_recording = False
        if not save:
            self._give_up(window, reason, was_open=True)
            return
        if reason:
            self._journal.note(f"A window ended early, since {reason}.")
        assert window.at_start
        steps = range(window.first_step, self._step + is_step_whole)
        if (
            steps
            and now.backwards > window.at_start.backwards
            and now.updates == window.at_start.updates
        ):
            self._journal.note(
                "A window held no optimizer update. Cover whole accumulation cycles."
            )
        if raw and os.path.exists(raw) and ended_ns > window.started_ns:
            self._caps.bytes_per_s = os.path.getsize(raw) / (ended_ns - window.started_ns) * 1e9
        self._delivery.submit(
            Taken(
                trigger=window.trigger,
                steps=steps,
                unfinished_step=None if is_step_whole else self._step,
                since_ns=window.since_ns,
                until_ns=core.now_ns(),
                stall_ns=core.now_ns() - ended_ns,
                raw=raw,
                is_endless=self._is_endless(window),
                answers=self._answers(window),
            )
        )

    def _give_up(self, window: _Open | None, reason: str, was_open: bool = False) -> None:
        if not window:
            return
        if not was_open and not window.chosen:
            self._scheduled.is_sitting_out = True
        self._journal.missed(window.trigger, 1, window.since_ns if was_open else None)
        self._journal.note(f"A window was not captured, since {reason}.")
        for answer in self._answers(window):
            answer(False, reason)

    def _account_for_the_rest(self) -> None:
        scheduled, steps = self._scheduled, counts().steps_since(self._origin)
        ended = f"profiling ended after {counted(steps, 'step')}"
        if not steps:
            ended = "no training step was seen. To mark steps, call stepwatch.step() after each"
        for chosen in self.waiting:
            self._give_up(_Open(chosen.trigger, 0, chosen), ended)
        planned = scheduled.planned
        if missed := max(0, (1 if planned is None else planned) - self._scheduled_windows):
            self._journal.missed(scheduled.trigger, missed, None)
            function, due = scheduled.function, ""
            if isinstance(function, Schedule) and (at := function.next_busy(steps + 1)) is not None:
                due = f" The next was to warm up from step {at:,}."
            self._journal.note(
                f"{counted(missed, 'window')} of the schedule never began, since {ended}.{due}"
            )

    def _is_endless(self, window: _Open) -> bool:
        return window.trigger in ("slowdown", "request") or (
            window.trigger == "schedule" and self._scheduled.planned is None
        )

    def _answers(self, window: _Open) -> list[Answer]:
        return window.answers + (window.chosen.answers if window.chosen else [])

    @contextlib.contextmanager
    def _stall(self) -> Iterator[None]:
        """Our own time, which must not pass for a fetch or a forward pass."""
        if self._is_stalling:
            yield
            return
        try:
            self._is_stalling = True
            core.mark(Event.STALL)
            yield
        finally:
            self._is_stalling = False
            core.mark(Event.STALL + 1)
