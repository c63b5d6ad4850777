"""The rules by which the core counts steps as they happen, for windows to start and stop on.

The report's steps are decided afterwards, with hindsight. These can only go by the past: a step
ends with `step()`; or else with the fetch after training; or, with no fetch, with its optimizer.
A trainer's batch counts as a fetch and as training.
"""

import array
from typing import NamedTuple

from stepwatch.record.native.core import core
from stepwatch.record.native.events import CODE_COUNT, Event

_STATES, _COLUMNS = 32, 128
_STARTED, _MARKED, _FETCHED, _TRAINED, _IN_BACKWARD = (1 << bit for bit in range(5))
_DETECTED, _MARK, _UPDATE, _BACKWARD, _RINGS, _EARLY = (1 << bit for bit in range(5, 11))
_SIGNS_OF_A_LOOP = (
    Event.SETUP,
    Event.ITERATE,
    Event.FETCH,
    Event.BACKWARD,
    Event.LOAD,
    Event.BATCH,
)
_COUNTED = (*_SIGNS_OF_A_LOOP, Event.STEP, Event.DROPPED)


class Counts(NamedTuple):
    detected: int
    marked: int
    updates: int
    backwards: int

    @property
    def edges(self) -> int:
        """What the core's alarm is set in."""
        return self.detected + self.marked

    def steps_since(self, start: "Counts") -> int:
        return self.marked - start.marked or self.detected - start.detected


def counts() -> Counts:
    return Counts(*core.get_counts())


def install_rules() -> None:
    table = array.array("H")
    for state in range(_STATES):
        row = array.array("H", [state]) * _COLUMNS
        for code in range(CODE_COUNT):
            if code in _COUNTED or (code % 2 and code <= Event.BATCH_END):
                row[2 * code], row[2 * code + 1] = (
                    _rule(state, code, False),
                    _rule(state, code, True),
                )
        table += row
    core.set_rules(table.tobytes())


def _rule(state: int, code: int, raised: bool) -> int:
    """The next state, and what to count."""
    if code == Event.STEP:
        return _STARTED | _MARKED | _MARK | _RINGS * (not state & _MARKED)
    if code in _SIGNS_OF_A_LOOP and not state & _STARTED:
        return _rule(state | _STARTED, code, raised) | _RINGS | _EARLY
    if code == Event.BACKWARD:
        return state | _IN_BACKWARD
    if code == Event.BACKWARD_END:
        return state & ~_IN_BACKWARD | (_TRAINED | _BACKWARD) * (not raised)

    if code == Event.GRAD_END and not state & _FETCHED:  # with a fetch, the optimizer will tell
        return state | _TRAINED * (not raised)
    if code == Event.BATCH_END:
        return state | _TRAINED * (not raised)

    has_ended = state & (_TRAINED | _MARKED | _IN_BACKWARD) == _TRAINED
    ended = state & ~_TRAINED | _DETECTED
    if code in (Event.ITERATE, Event.FETCH, Event.LOAD, Event.BATCH):
        return (ended | _EARLY if has_ended else state) | _FETCHED
    if code == Event.DROPPED or (code == Event.FETCH_END and raised):
        return state & ~_FETCHED
    if code in (Event.OPTIMIZER_END, Event.SCALER_END):
        if state & _FETCHED:
            return state | _TRAINED | _UPDATE
        return (ended if has_ended else state) | _UPDATE
    return state
