"""Schedules of windows: the action at each step, and what each change of action sets off."""

import enum
import warnings
from types import FunctionType
from typing import Any, Final, NamedTuple, TypeVar, cast

from stepwatch.system.errors import InputError
from stepwatch.system.package import stable_name

_Function = TypeVar("_Function")

NO_WARMUP: Final = "With no warmup, a window's first step pays for the profiler's start."
_UNUSED = "the schedule went from WARMUP to NONE, so nothing was recorded."
_UNSAVED = "the schedule stopped recording without RECORD_AND_SAVE, so that window was dropped."


@stable_name
class Action(enum.Enum):
    """What a schedule asks for in one step. Each equals torch's ProfilerAction of that name."""

    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3

    def __eq__(self, other: object) -> bool:
        is_torchs = type(other).__name__ == "ProfilerAction"
        return self is other or (is_torchs and getattr(other, "name", None) == self.name)

    def __hash__(self) -> int:
        return hash(self.name)


NONE, WARMUP, RECORD, SAVE = Action


class Schedule(NamedTuple):
    """A function from a step's number to its action, as plain data. Made by `schedule()`."""

    wait: int
    warmup: int
    active: int
    repeat: int = 0
    skip_first: int = 0
    skip_first_wait: int = 0

    def __call__(self, step: int) -> Action:
        if step < 0:
            raise InputError(f"steps are counted from 0, and so can't be {step}")
        cycle, place = self._place(step)
        if step < self.skip_first or 0 < self.repeat <= cycle or place < self.wait:
            return NONE
        if place < self.wait + self.warmup:
            return WARMUP
        return SAVE if place == self.wait + self.warmup + self.active - 1 else RECORD

    def next_busy(self, step: int) -> int | None:
        """The first step from this one on that does not wait."""
        step = max(step, self.skip_first)
        cycle, place = self._place(step)
        return None if 0 < self.repeat <= cycle else step + max(0, self.wait - place)

    def _place(self, step: int) -> tuple[int, int]:
        shifted = step - self.skip_first + (self.wait if self.skip_first_wait else 0)
        return divmod(shifted, self.wait + self.warmup + self.active)


@stable_name
def schedule(
    *,
    wait: int,
    warmup: int,
    active: int,
    repeat: int = 0,
    skip_first: int = 0,
    skip_first_wait: int = 0,
) -> Schedule:
    """As in torch.profiler: skip steps, then wait, warm up and record, `repeat` times or for ever.

    A non-zero `skip_first_wait` leaves out the first wait.
    """
    made = checked(Schedule(wait, warmup, active, repeat, skip_first, skip_first_wait))
    if not warmup:
        warnings.warn(NO_WARMUP, stacklevel=2)
    return made


def checked(given: Schedule) -> Schedule:
    for name, value in given._asdict().items():
        least = 1 if name == "active" else 0
        if not hasattr(value, "__index__") or (value < least and name != "skip_first_wait"):
            raise InputError(f"{name} can't be {value!r}. Give a whole number, {least} or more")
    return Schedule(*map(int, given))


def as_plain_data(function: _Function) -> _Function:
    """Our equivalent of a `torch.profiler.schedule`. Any other function is returned as it is.

    torch's can't be pickled, and hides how often it repeats.
    """
    if made := closure_of(function, "schedule"):
        values = {name: made[name] for name in Schedule._fields if name in made}
        if values.keys() == made.keys():
            return cast(_Function, Schedule(**values))
    return function


def closure_of(function: object, factory: str) -> dict[str, Any] | None:
    """The variables that a function closes over, if torch.profiler's `factory` made it."""
    if not isinstance(function, FunctionType) or function.__module__ != "torch.profiler.profiler":
        return None
    if not function.__qualname__.startswith(f"{factory}.<locals>."):
        return None
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    return dict(zip(function.__code__.co_freevars, values, strict=True))


def action_of(value: object) -> Action:
    """What a schedule has returned, be it our action or torch's, as ours."""
    for action in Action:
        if action == value:
            return action
    names = ", ".join(Action.__members__)
    raise InputError(f"a schedule can't return {value!r}. Return stepwatch.Action's {names}")


class Transition(NamedTuple):
    """What to do between two steps' actions, in the order of these fields."""

    warning: str = ""
    discard: bool = False
    save: bool = False
    prepare: bool = False
    start: bool = False


# A second action of None is the end of profiling.
TRANSITIONS: Final[dict[tuple[Action, Action | None], Transition]] = {
    (NONE, NONE): Transition(),
    (NONE, WARMUP): Transition(prepare=True),
    (NONE, RECORD): Transition(prepare=True, start=True),
    (NONE, SAVE): Transition(prepare=True, start=True),
    (NONE, None): Transition(),
    (WARMUP, NONE): Transition(_UNUSED, discard=True),
    (WARMUP, WARMUP): Transition(),
    (WARMUP, RECORD): Transition(start=True),
    (WARMUP, SAVE): Transition(start=True),
    (WARMUP, None): Transition(discard=True),
    (RECORD, NONE): Transition(_UNSAVED, discard=True),
    (RECORD, WARMUP): Transition(_UNSAVED, discard=True, prepare=True),
    (RECORD, RECORD): Transition(),
    (RECORD, SAVE): Transition(),
    (RECORD, None): Transition(save=True),
    (SAVE, NONE): Transition(save=True),
    (SAVE, WARMUP): Transition(save=True, prepare=True),
    (SAVE, RECORD): Transition(save=True, prepare=True, start=True),
    (SAVE, SAVE): Transition(save=True, prepare=True, start=True),
    (SAVE, None): Transition(save=True),
}
