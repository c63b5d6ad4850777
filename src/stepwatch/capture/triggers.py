"""What sets a window off: the user's schedule, or a request for one at a given step."""

from collections.abc import Callable
from dataclasses import dataclass, field

from stepwatch.capture.schedule import NONE, RECORD, SAVE, WARMUP, Action, Schedule, action_of
from stepwatch.record.steps.counting import Counts
from stepwatch.store.records import Trigger, WindowSettings

ScheduleFunction = Callable[[int], object] | Schedule
Answer = Callable[[bool, str], None]  # whether there is a window, and its file or why there is none


def whole_block(step: int) -> Action:
    """The schedule of `profile(operators=True)`, which records every step."""
    return RECORD


class ScheduleFollower:
    """Follows a schedule, and sits out the rest of a cycle whose window could not go on."""

    def __init__(self, function: ScheduleFunction | None, first: Action | None = None) -> None:
        """`first` is what the function gave for step 0, which it is not asked for twice."""
        self._first = first
        self.function = function
        self.is_sitting_out = False
        self._previous = NONE
        self.delay = 0  # steps by which it runs behind the count

    @classmethod
    def stored_in(cls, settings: WindowSettings) -> "ScheduleFollower":
        if settings.schedule:
            return cls(Schedule(**settings.schedule))
        return cls(whole_block if settings.operators == "block" else None)

    @property
    def trigger(self) -> Trigger:
        return "block" if self.function is whole_block else "schedule"

    @property
    def planned(self) -> int | None:
        """How many windows it has, if that is known."""
        if isinstance(self.function, Schedule):
            return self.function.repeat or None
        return 0 if self.function is None else 1 if self.trigger == "block" else None

    def catch_up(self, before: int, step: int) -> None:
        """The count has jumped from `before`. What was due meanwhile starts now."""
        if (due := self.next_busy(before + 1)) is not None:
            self.delay += max(0, step - due)

    def action_at(self, step: int) -> Action:
        step -= self.delay
        action = self._first if step == 0 else None
        action = action or (action_of(self.function(step)) if self.function else NONE)
        if action is NONE or self._previous is SAVE or (self._previous, action) == (RECORD, WARMUP):
            self.is_sitting_out = False
        self._previous = action
        return NONE if self.is_sitting_out else action

    def next_busy(self, step: int) -> int | None:
        """The first step from this one on at which the schedule may do something, if any."""
        if isinstance(self.function, Schedule):
            due = self.function.next_busy(step - self.delay)
            return None if due is None else due + self.delay
        is_over = self.function is None or (self.is_sitting_out and self.trigger == "block")
        return None if is_over else step


@dataclass
class WindowRequest:
    """A window outside any schedule: for `--operators`, `capture` or a slowdown.

    It starts after an optimizer update, and ends with one.
    """

    trigger: Trigger
    at_step: int  # of its warm-up
    steps: int
    answers: list[Answer] = field(default_factory=list)
    _waited: int = 0

    def action_after(self, action: Action, recorded: int, ends_a_cycle: bool, limit: int) -> Action:
        """The next step's action, once `recorded` steps are done.

        It is never SAVE, since only hindsight shows an update.
        """
        if action is NONE:
            return WARMUP
        if action is WARMUP:
            self._waited += 1
            return RECORD if ends_a_cycle or self._waited >= limit else WARMUP
        return NONE if recorded >= self.steps and ends_a_cycle else RECORD


def ends_a_cycle(before: Counts, after: Counts) -> bool:
    """Whether a step leaves no gradients waiting: it updated, or it did not train."""
    return after.updates > before.updates or after.backwards == before.backwards
