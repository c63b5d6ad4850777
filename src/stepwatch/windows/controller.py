"""Decides when windows open and close, on the training thread, at the edges of steps."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator

from stepwatch._units import counted
from stepwatch.attach.kineto import has_optimizers
from stepwatch.record import faults
from stepwatch.record.core import core
from stepwatch.record.counting import Counts
from stepwatch.record.events import Event
from stepwatch.windows.actions import NONE, SAVE, TRANSITIONS, WARMUP, Action, Schedule
from stepwatch.windows.plans import Chosen, Scheduled, ends_a_cycle
from stepwatch.windows.slowdown import SlowdownWatch
from stepwatch.windows.taker import Take, Taker

_FIRST_WARMUP_STEP, _CHOSEN_STEPS = 4, 3
_LONGEST_FIRST_CYCLE = 66


class Controller:
    def __init__(
        self, taker: Taker, scheduled: Scheduled, counts: Callable[[], Counts], origin: Counts
    ) -> None:
        self.taker, self._scheduled, self._counts = taker, scheduled, counts
        self._origin = self._at_edge = self._at_start = origin
        self._action, self._step, self._edge_ns = NONE, -1, 0
        self._chosen: Chosen | None = None  # that the open window is for
        self._first_step = self._scheduled_windows = 0
        self._is_over = self._was_disturbed = self._is_stalling = False
        self._slowdown = SlowdownWatch() if taker.settings.capture_on_slowdown else None
        self.waiting = deque[Chosen]()  # added to by any thread
        if taker.settings.operators == "window" or self._slowdown:
            self.waiting.append(Chosen("operators", _FIRST_WARMUP_STEP, _CHOSEN_STEPS))

    @property
    def steps_to_alarm(self) -> int | None:
        """How many edges may pass before `on_edge` has something to do."""
        if self._is_over:
            return None
        if self.taker.open or self._slowdown or self.taker.holds_kineto:
            return 1
        step = self._counts().steps_since(self._origin)
        due = [self._scheduled.next_busy(step + 1), *(each.at_step for each in list(self.waiting))]
        return min((max(1, each - step) for each in due if each is not None), default=None)

    def on_edge(self) -> None:
        if self._is_over or not self.taker.may_switch:
            return
        now, now_ns, is_open = self._counts(), core.now_ns(), bool(self.taker.open)
        step = now.steps_since(self._origin)
        is_first_mark = now.marked > self._origin.marked == self._at_edge.marked
        is_reset = is_first_mark and self._step > 0 and self._scheduled.trigger != "block"
        if is_reset and self._scheduled_windows > is_open:
            self.taker.journal.note(
                "The first step() set the count back, so the schedule began again. Windows before "
                "it go by detected steps. To prevent that, call step() from the first batch on."
            )
        if is_reset and is_open:
            with self._stall():
                self._action, is_open = NONE, False
                self.taker.drop("the first step() set the count back")
        elif step == self._step and not (is_first_mark and step):
            return
        watch = None if is_open or self._was_disturbed or self._step < 0 else self._slowdown
        if watch and watch.has_slowed(now_ns - self._edge_ns, now_ns):
            self.waiting.append(Chosen("slowdown", step, _CHOSEN_STEPS))
        self._was_disturbed = is_open
        self._advance(step, self._ends_a_cycle(now))
        self._step, self._at_edge, self._edge_ns = step, now, now_ns

    def end_if_overdue(self) -> None:
        taker = self.taker
        if taker.open and taker.may_switch and (reason := taker.reason_to_end(0)):
            self.step_aside(reason)

    def step_aside(self, reason: str) -> None:
        with self._stall():
            if self.taker.open:
                self._end_early(reason, is_step_whole=False)
            else:
                self.taker.let_go()

    def on_thread_end(self) -> None:
        """No event is logged, since the core has let go of the thread."""
        if self.taker.open:
            self._apply_transition(None, self._step, None, self._has_worked())
            self._action = NONE
        self.taker.let_go()

    def pause(self) -> None:
        """Steps of another kind begin. A window that is cut short goes on when ours come again."""
        if not (self.taker.open and self.taker.may_switch):
            return
        with self._stall():
            has_worked = self._has_worked()
            if not self._chosen and not (self._action is SAVE and has_worked):
                self._scheduled_windows -= 1
            if self.taker.annotations and (has_worked or self._step > self._first_step):
                self._save(is_step_whole=has_worked)
            else:
                self._action = NONE
                self.taker.drop(None)
                self.waiting += filter(None, [self._chosen])
            self._step -= not has_worked  # so that its edge comes again

    def finish(self) -> None:
        self._is_over = True
        with self._stall():
            if self.taker.is_on_another_thread:
                self.taker.abandon("profiling was stopped from another thread")
            elif self.taker.open:
                self._apply(None, self._step, is_step_whole=self._has_worked())
            else:
                self.taker.let_go()
            self._account_for_the_rest()
            self.taker.wait_for_handlers()

    def abort(self) -> None:
        """After a fault of ours."""
        self._is_over = True
        self.taker.abandon("windows were switched off after an error")

    def forget_in_fork(self) -> None:
        self._is_over = True
        if self.taker.annotations:
            self.taker.annotations.close()

    # From one action to the next

    def _advance(self, step: int, is_cycle_over: bool) -> None:
        taker, recorded, chosen_action = self.taker, 0, None
        taker.let_go()
        if taker.annotations:
            taker.annotations.end_step()
            recorded = step - self._first_step
        if taker.open and self._chosen:
            limit = taker.settings.max_window_steps
            chosen_action = self._chosen.action_after(self._action, recorded, is_cycle_over, limit)
        is_ending = self._action is SAVE or chosen_action is NONE
        if taker.open and (reason := taker.reason_to_end(recorded, only_faults=is_ending)):
            with self._stall():
                self._end_early(reason, is_step_whole=True)

        action, chosen = self._scheduled.action_at(step), None
        if taker.open and self._chosen and action is not NONE:
            self._give_way_to_schedule(taker.open, self._chosen)
        elif taker.open and chosen_action:
            action = chosen_action
            if action is NONE:
                self._action = SAVE
        elif action is NONE and self._action in (NONE, SAVE) and (chosen := self._take_due(step)):
            action = WARMUP
        self._apply(action, step, chosen)
        if taker.annotations:
            taker.annotations.begin_step(step)

    def _ends_a_cycle(self, now: Counts) -> bool:
        if ends_a_cycle(self._at_edge, now):
            return True
        return bool(self.taker.open) and not self._expects_updates(now)

    def _expects_updates(self, now: Counts) -> bool:
        """One that is written by hand, or compiled, is never seen."""
        is_early = now.steps_since(self._origin) < _LONGEST_FIRST_CYCLE
        return now.updates > self._origin.updates or (is_early and has_optimizers())

    def _give_way_to_schedule(self, window: Take, chosen: Chosen) -> None:
        if window.annotations:
            self._action = SAVE
            self.taker.journal.note("A window may have ended early, to give way to the schedule.")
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
        chosen: Chosen | None = None,
        is_step_whole: bool = True,
    ) -> None:
        if any(TRANSITIONS[self._action, action]):
            with self._stall():
                self._apply_transition(action, step, chosen, is_step_whole)
        self._action = action if action and self.taker.open else NONE

    def _apply_transition(
        self, action: Action | None, step: int, chosen: Chosen | None, is_step_whole: bool
    ) -> None:
        transition = TRANSITIONS[self._action, action]
        if transition.warning:
            faults.warn(transition.warning)
        if transition.discard:
            reason = transition.warning.removesuffix(".")
            self.taker.drop(reason or "profiling ended during its warm-up")
        if transition.save:
            self._save(is_step_whole)
        if transition.prepare:
            self._prepare(chosen)
        if transition.start and self.taker.open:
            self._start(self.taker.open, step)

    def _take_due(self, step: int) -> Chosen | None:
        chosen = next((each for each in list(self.waiting) if each.at_step <= step), None)
        if chosen:
            self.waiting.remove(chosen)
        return chosen

    def _take_for(self, chosen: Chosen | None) -> Take:
        if chosen:
            return Take(chosen.trigger, chosen.trigger != "operators", list(chosen.answers))
        trigger = self._scheduled.trigger
        return Take(trigger, trigger == "schedule" and self._scheduled.planned is None)

    def _prepare(self, chosen: Chosen | None) -> None:
        self._chosen = chosen
        self._scheduled_windows += not chosen
        self.taker.prepare(self._take_for(chosen), self)
        if not self.taker.open and not chosen:
            self._scheduled.is_sitting_out = True

    def _start(self, window: Take, step: int) -> None:
        # A schedule that leaves no room for them answers requests with its own window.
        while not self._chosen and (due := self._take_due(step)):
            window.answers += due.answers
        self._first_step, self._at_start = step, self._counts()
        self.taker.start()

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
        is_saved = self.taker.save(steps, None if is_step_whole else self._step, reason)
        lacks_update = now.backwards > start.backwards and now.updates == start.updates
        if is_saved and steps and lacks_update and self._expects_updates(now):
            self.taker.journal.note(
                "A window held no optimizer update. Cover whole accumulation cycles."
            )

    def _account_for_the_rest(self) -> None:
        scheduled, steps = self._scheduled, self._counts().steps_since(self._origin)
        ended = f"profiling ended after {counted(steps, 'step')}"
        if not steps:
            ended = "no training step was seen. To mark steps, call stepwatch.step() after each"
        for chosen in self.waiting:
            self.taker.give_up(self._take_for(chosen), ended)
        planned = scheduled.planned
        if missed := max(0, (1 if planned is None else planned) - self._scheduled_windows):
            self.taker.journal.missed(scheduled.trigger, missed, None)
            function, due = scheduled.function, ""
            if isinstance(function, Schedule) and (at := function.next_busy(steps + 1)) is not None:
                due = f" The next was to warm up from step {at:,}."
            self.taker.journal.note(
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
            core.mark(Event.STALL + 1)
