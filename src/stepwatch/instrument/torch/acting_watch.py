"""Counts the model's calls for the first steps of a known environment, and what each is given."""

from collections import Counter
from typing import Any

from stepwatch.instrument.torch.model_inputs import input_of, samples_in, shape_of, takes_time_first
from stepwatch.record import facts
from stepwatch.record.native.core import core
from stepwatch.record.steps.counting import counts
from stepwatch.store.records import ActingCalls

_TURNS = 5  # so that the median passes over a check of the model before the loop
_MOST_CALLS = 4096  # that are waited for those turns, as where most actions are random


class ActingWatch:
    """A turn is the calls that an environment's step follows with no backward pass between."""

    def __init__(self) -> None:
        self._turns: list[tuple[int, int, int, int]] = []
        self._calls = Counter[object]()  # in this turn, by place
        self._latest, self._progress, self._left = (0, 0), _progress(), _MOST_CALLS

    @property
    def is_done(self) -> bool:
        return self._left <= 0

    def on_call(self, place: object, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> None:
        if self.is_done:
            return
        self._left -= 1
        if (progress := _progress()) != self._progress:
            self._end_turn(*(x - y for x, y in zip(progress, self._progress, strict=True)))
            self._progress = progress
        self._calls[place] += 1
        # The last call counts, since those before it may be a critic's or an encoder's.
        shape = shape_of(input_of(args, kwargs))
        self._latest = self._calls[place], samples_in(shape, takes_time_first(args[0]))

    def _end_turn(self, environment_calls: int, steps: int, backwards: int) -> None:
        if self._calls and environment_calls and not backwards:
            self._turns.append((*self._latest, environment_calls, steps))
        self._calls.clear()
        if len(self._turns) == _TURNS:
            medians = (sorted(each)[_TURNS // 2] for each in zip(*self._turns, strict=True))
            facts.add(ActingCalls(core.now_ns(), *medians))
            self._left = 0


def _progress() -> tuple[int, int, int]:
    calls, steps, *_ = core.get_environment_counts()
    return calls, steps, counts().backwards
