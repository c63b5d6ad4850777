"""Decides when windows open and close, on the training thread, at the edges of steps."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator

from stepwatch.capture.kineto import has_optimizers
from stepwatch.capture.recorder import OpenWindow, WindowRecorder
from stepwatch.capture.schedule import NONE, SAVE, TRANSITIONS, WARMUP, Action, Schedule
from stepwatch.capture.slowdown import SlowdownWatch
from stepwatch.capture.triggers import ScheduleFollower, WindowRequest, ends_a_cycle
from stepwatch.record import faults
from stepwatch.record.native.core import core
from stepwatch.record.native.events import Event
from stepwatch.record.steps.counting import Counts
from stepwatch.system.units import counted

_FIRST_WARMUP_STEP = 4  # the steps before it fill caches and allocate the optimizer's state
_CHOSEN_STEPS = 3  # the fewest in which one odd step stands out
_LONGEST_FIRST_CYCLE = 66  # accumulation over 64 batches, and a little; later, no update will come


class WindowController:
    """Takes one recording's windows, by its schedule and by requests, as its steps are counted."""

    def __init__(
        self,
        recorder: WindowRecorder,
        scheduled: ScheduleFollower,
        counts: Callable[[], Counts],
        origin: Counts,
    ) -> None:
        self.recorder, self._scheduled, self._counts = recorder, scheduled, counts
        self._origin = self._at_edge = self._at_start = origin
        self._action, self._step, self._edge_ns = NONE, -1, 0
        self._chosen: WindowRequest | None = None  # that the open window is for
        self._first_step = self._scheduled_windows = 0
        self._is_over = self._was_disturbed = self._is_stalling = False
        self._slowdown = SlowdownWatch() if recorder.settings.capture_on_slowdown else None
        self.waiting = deque[WindowRequest]()  # added to by any thread
        if recorder.settings.operators == "window" or self._slowdown:
            self.waiting.append(WindowRequest("operators", _FIRST_WARMUP_STEP, _CHOSEN_STEPS))

    @property
    def steps_to_alarm(self) -> int | None:
        """How many edges may pass before `on_edge` has something to do."""
        if self._is_over:
            return None
        if self.recorder.open or self._slowdown or self.recorder.holds_kineto:
            return 1
        step = self._counts().steps_since(self._origin)
        due = [self._scheduled.next_busy(step + 1), *(each.at_step for each in list(self.waiting))]
        return min((max(1, each - step) for each in due if each is not None), default=None)

    def on_edge(self) -> None:
        if self._is_over or not self.recorder.may_switch:
            return
        now, now_ns, is_open = self._counts(), core.now_ns(), bool(self.recorder.open)
        step = now.steps_since(self._origin)
        is_first_mark = now.marked > self._origin.marked == self._at_edge.marked
        is_reset = is_first_mark and self._step > 0 and self._scheduled.trigger != "block"
        if is_reset and self._scheduled_windows > is_open:
            self.recorder.journal.note(
                "The first step() set the count back, so the schedule began again. Windows before "
                "it go by detected steps. To prevent that, call step() from the first batch on."
            )
        if is_reset and is_open:
            with self._stall():
                self._action, is_open = NONE, False
                self.recorder.drop("the first step() set the count back")
        elif step <= self._step and not (is_first_mark and step):
            return
        if is_first_mark:
            self._scheduled.delay = 0
        elif now.late > self._at_edge.late:
            self._scheduled.catch_up(self._step, step)
        watch = None if is_open or self._was_disturbed or self._step < 0 else self._slowdown
        if watch and watch.has_slowed(now_ns - self._edge_ns, now_ns):
            self.waiting.append(WindowRequest("slowdown", step, _CHOSEN_STEPS))
        self._was_disturbed = is_open
        self._advance(step, self._ends_a_cycle(now))
        self._step, self._at_edge, self._edge_ns = step, now, now_ns

    def end_if_overdue(self) -> None:
        recorder = self.recorder
        if recorder.open and recorder.may_switch and (reason := recorder.reason_to_end(0)):
            self.step_aside(reason)

    def step_aside(self, reason: str) -> None:
        with self._stall():
            if self.recorder.open:
                self._end_early(reason, is_step_whole=False)
            else:
                self.recorder.let_go()

    def on_thread_end(self) -> None:
        """No event is logged, since the core has let go of the thread."""
        if self.recorder.open:
            self._apply_transition(None, self._step, None, self._has_worked())
            self._action = NONE
        self.recorder.let_go()

    def pause(self) -> None:
        """Steps of another kind begin. A window that is cut short goes on when ours come again."""
        if not (self.recorder.open and self.recorder.may_switch):
            return
        with self._stall():
            has_worked = self._has_worked()
            if not self._chosen and not (self._action is SAVE and has_worked):
                self._scheduled_windows -= 1
            if self.recorder.annotations and (has_worked or self._step > self._first_step):
                self._save(is_step_whole=has_worked)
            else:
                self._action = NONE
                self.recorder.drop(None)
                self.waiting += filter(None, [self._chosen])
            self._step -= not has_worked  # so that its edge comes again

    def finish(self) -> None:
        self._is_over = True
        with self._stall():
            if self.recorder.is_on_another_thread:
                self.recorder.abandon("profiling was stopped from another thread")
            elif self.recorder.open:
                self._apply(None, self._step, is_step_whole=self._has_worked())
            else:
                self.recorder.let_go()
            self._account_for_the_rest()
            self.recorder.wait_for_handlers()

    def abort(self) -> None:
        """After a fault of ours."""
        self._is_over = True
        self.recorder.abandon("windows were switched off after an error")

    def forget_in_fork(self) -> None:
        self._is_over = True
        if self.recorder.annotations:
            self.recorder.annotations.close()

    # From one action to the next

    def _advance(self, step: int, is_cycle_over: bool) -> None:
        recorder, recorded, chosen_action = self.recorder, 0, None
        recorder.let_go()
        if recorder.annotations:
            recorder.annotations.end_step()
            recorded = step - self._first_step
        if recorder.open and self._chosen:
            limit = recorder.settings.max_window_steps
            chosen_action = self._chosen.action_after(self._action, recorded, is_cycle_over, limit)
        is_ending = self._action is SAVE or chosen_action is NONE
        if recorder.open and (reason := recorder.reason_to_end(recorded, only_faults=is_ending)):
            with self._stall():
                self._end_early(reason, is_step_whole=True)

        action, chosen = self._scheduled.action_at(step), None
        if recorder.open and self._chosen and action is not NONE:
            self._give_way_to_schedule(recorder.open, self._chosen)
        elif recorder.open and chosen_action:
            action = chosen_action
            if action is NONE:
                self._action = SAVE
        elif action is NONE and self._action in (NONE, SAVE) and (chosen := self._take_due(step)):
            action = WARMUP
        self._apply(action, step, chosen)
        if recorder.annotations:
            recorder.annotations.begin_step(step)

    def _ends_a_cycle(self, now: Counts) -> bool:
        if ends_a_cycle(self._at_edge, now):
            return True
        return bool(self.recorder.open) and not self._expects_updates(now)

    def _expects_updates(self, now: Counts) -> bool:
        """One that is written by hand, or compiled, is never seen."""
        is_early = now.steps_since(self._origin) < _LONGEST_FIRST_CYCLE
        return now.updates > self._origin.updates or (is_early and has_optimizers())

    def _give_way_to_schedule(self, window: OpenWindow, chosen: WindowRequest) -> None:
        if window.annotations:
            self._action = SAVE
            self.recorder.journal.note(
                "A window may have ended early, to give way to the schedule."
            )
            return
        self.waiting.append(chosen)
        scheduled, self._chosen = self._take_for(None), None
        window.trigger, window.is_endless = scheduled.trigger, scheduled.is_endless
        window.answers = []
        self._scheduled_windows += 1

    def _apply(
        self,
        action: Action | None,
        step: int,
        chosen: WindowRequest | None = None,
        is_step_whole: bool = True,
    ) -> None:
        if any(TRANSITIONS[self._action, action]):
            with self._stall():
                self._apply_transition(action, step, chosen, is_step_whole)
        self._action = action if action and self.recorder.open else NONE

    def _apply_transition(
        self, action: Action | None, step: int, chosen: WindowRequest | None, is_step_whole: bool
    ) -> None:
        transition = TRANSITIONS[self._action, action]
        if transition.warning:
            faults.warn(transition.warning)
        if transition.discard:
            reason = transition.warning.removesuffix(".")
            self.recorder.drop(reason or "profiling ended during its warm-up")
        if transition.save:
            self._save(is_step_whole)
        if transition.prepare:
            self._prepare(chosen)
        if transition.start and self.recorder.open:
            self._start(self.recorder.open, step)

    def _take_due(self, step: int) -> WindowRequest | None:
        chosen = next((each for each in list(self.waiting) if each.at_step <= step), None)
        if chosen:
            self.waiting.remove(chosen)
        return chosen

    def _take_for(self, chosen: WindowRequest | None) -> OpenWindow:
        if chosen:
            return OpenWindow(chosen.trigger, chosen.trigger != "operators", list(chosen.answers))
        trigger = self._scheduled.trigger
        return OpenWindow(trigger, trigger == "schedule" and self._scheduled.planned is None)

    def _prepare(self, chosen: WindowRequest | None) -> None:
        self._chosen = chosen
        self._scheduled_windows += not chosen
        self.recorder.prepare(self._take_for(chosen), self)
        if not self.recorder.open and not chosen:
            self._scheduled.is_sitting_out = True

    def _start(self, window: OpenWindow, step: int) -> None:
        # A schedule that leaves no room for them answers requests with its own window.
        while not self._chosen and (due := self._take_due(step)):
            window.answers += due.answers
        self._first_step, self._at_start = step, self._counts()
        self.recorder.start()

    # Ending

    def _has_worked(self) -> bool:
        """Whether the step in progress is a real one, and not just what follows the last."""
        now, before = self._counts(), self._at_edge
        return now.backwards > before.backwards or now.updates > before.updates

    def _end_early(self, reason: str, is_step_whole: bool) -> None:
        if not self._chosen:
            self._scheduled.is_sitting_out = True
        self._save(is_step_whole, reason)

    def _save(self, is_step_whole: bool, reason: str = "") -> None:
        self._action, now, start = NONE, self._counts(), self._at_start
        steps = range(self._first_step, self._step + is_step_whole)
        is_saved = self.recorder.save(steps, None if is_step_whole else self._step, reason)
        lacks_update = now.backwards > start.backwards and now.updates == start.updates
        if is_saved and steps and lacks_update and self._expects_updates(now):
            self.recorder.journal.note(
                "A window held no optimizer update. Cover whole accumulation cycles."
            )

    def _account_for_the_rest(self) -> None:
        scheduled, steps = self._scheduled, self._counts().total_since(self._origin)
        ended = f"profiling ended after {counted(steps, 'step')}"
        if not steps:
            ended = "no training step was seen. To mark steps, call stepwatch.step() after each"
        for chosen in self.waiting:
            self.recorder.give_up(self._take_for(chosen), ended)
        planned = scheduled.planned
        if missed := max(0, (1 if planned is None else planned) - self._scheduled_windows):
            self.recorder.journal.missed(scheduled.trigger, missed, None)
            function, due = scheduled.function, ""
            if isinstance(function, Schedule) and (at := function.next_busy(steps + 1)) is not None:
                due = f" The next was to warm up from step {at:,}."
            self.recorder.journal.note(
                f"{counted(missed, 'window')} of the schedule never began, since {ended}.{due}"
            )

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
            core.mark(Event.STALL_END)
