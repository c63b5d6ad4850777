"""Finds the training loop in one thread's rows: its start and end, its steps and its phases."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwatch.store.reader import Table
from stepwatch.store.records import CallSite, Model, Suspension
from stepwatch.store.rows import (
    BACKWARD,
    CHECKPOINT,
    COMPILE,
    DATA,
    ENVIRONMENT,
    FORWARD,
    HOOKS,
    OPTIMIZER,
    OTHER,
    ROLLOUT,
    VALIDATION,
    RowFlag,
)

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

MODEL_WORK = [FORWARD, BACKWARD, OPTIMIZER]
BETWEEN_PASSES = [DATA, HOOKS, OTHER, ENVIRONMENT]
COLLECTING = [ROLLOUT, ENVIRONMENT]
STEP_WORK = [DATA, *MODEL_WORK, OTHER]
# In a run that trains, these phases of an evaluation batch are validation.
_EVALUATION_WORK = [DATA, FORWARD, BACKWARD]

CLOCK_SLACK_NS = 1000  # a row's times are exact to seven digits

_EVALUATED = RowFlag.NO_GRAD | RowFlag.EVAL_MODE
_TYPICAL_OF_FIRST = 20  # steps, which are near enough to the first to say how long it took
_NONE = np.zeros(0, np.int64)
_HOLDS_A_PAUSE = 0.99  # of a suspension's length, since a row's times are rounded
_UNUSED_BATCH = 0.25  # of a typical batch's forward time, under which the loop did no work on it
_LEAST_REQUESTS = 3  # fewer calls of a model are a check of it, and no loop
_LONGEST_TYPICAL = 2  # times the typical time, beyond which a batch or step holds something else


def has(flags: NDArray[np.uint32], any_of: int) -> Mask:
    """Which rows have any of these flags."""
    found: Mask = flags & np.uint32(any_of) != 0
    return found


def ratio(part: Floats, whole: Floats) -> Floats:
    """The quotient, or 0 where there is no whole."""
    shape = np.broadcast_shapes(np.shape(part), np.shape(whole))
    found: Floats = np.divide(part, whole, out=np.zeros(shape), where=np.asarray(whole) > 0)
    return found


class Acting(NamedTuple):
    """The model's calls in rollouts, as far as they were watched."""

    site: CallSite
    calls_per_s: float | None  # of the loop's time


@dataclass(frozen=True)
class Loop:
    """One thread's training or inference loop: its time by phase, and columns for its steps."""

    start_ns: int
    end_ns: int
    phase_s: Floats
    step_s: Floats
    step_start_ns: NDArray[np.int64]
    step_phase_ns: NDArray[np.float32]  # a row for each step
    step_flags: NDArray[np.uint32]
    step_samples: NDArray[np.int64]
    step_compiled: Mask
    updates: int = 0
    checkpoints: int = 0  # rows that hold any
    validation_batches: int = 0
    validation_ns: tuple[NDArray[np.int64], NDArray[np.int64]] = (_NONE, _NONE)  # starts and ends
    setup_batches: int = 0  # read before the loop
    unexplained_batches: int = 0  # counted as validation only for want of a backward pass
    stepless_training_s: float = 0.0
    batches_without_round: int = 0
    steps_with_validation: int = 0
    unbounded_s: float = 0.0  # of a last evaluation that ran until recording ended
    eval_is_forward: bool = False
    trains: bool = False
    is_marked: bool = False
    left_out_ns: tuple[NDArray[np.int64], NDArray[np.int64]] = (_NONE, _NONE)  # steps in windows
    census_ns: tuple[tuple[int, int], ...] = ()  # of each try at one, and each search for holders
    earlier_steps: int = 0  # whose rows are not at hand
    models: tuple[Model, ...] = ()  # that it trains together
    updates_ns: tuple[int, int] | None = None  # the first and the last
    # The samples whose stacks showed another phase than the hooks did: their times, and that phase.
    rebooked: tuple[NDArray[np.int64], NDArray[np.int64]] = (_NONE, _NONE)
    acting: Acting | None = None
    idle_s: float = 0.0  # in which a server waited for requests, if that is a good part of its time
    tokens_per_step: float | None = None  # by the model's input, where there is no loader

    @property
    def wall_s(self) -> float:
        return float(self.phase_s.sum())

    @property
    def in_census(self) -> Mask:
        """The steps that taking a census slowed."""
        slowed = np.zeros(len(self.step_s), bool)
        for since_ns, until_ns in self.census_ns:
            first, last = self.step_at(np.array([since_ns, until_ns]) + CLOCK_SLACK_NS).tolist()
            slowed[max(0, first) : last + 1] = True
        return slowed

    @property
    def has_fetches(self) -> bool:
        return len(self.step_flags) > 0 and has(self.step_flags, RowFlag.FETCHED).mean() > 0.5

    @property
    def fill_s(self) -> float:
        """The time until the first update, less any compiling."""
        if not self.updates_ns:
            return 0.0
        compiling_ns = float(self.step_phase_ns[:1, COMPILE].sum())
        return max(0.0, self.updates_ns[0] - self.start_ns - compiling_ns) / 1e9

    @property
    def serves_requests(self) -> bool:
        """Whether its steps are calls of the model, or of `generate`, with no training."""
        return not self.trains and bool(has(self.step_flags, RowFlag.REQUEST).any())

    def is_validating(self, times_ns: NDArray[np.int64]) -> Mask:
        return _lie_in(times_ns, *self.validation_ns, slack_ns=0)

    def holds(self, times_ns: NDArray[np.int64], slack_ns: int = 0) -> Mask:
        """Which moments lie in the loop, and in no step that was left out."""
        is_inside: Mask = (times_ns >= self.start_ns) & (times_ns <= self.end_ns + slack_ns)
        return is_inside & ~_lie_in(times_ns, *self.left_out_ns, slack_ns)

    def number_of(self, step: int) -> int:
        """A step's number among all steps, those left out included."""
        left_out = np.searchsorted(self.left_out_ns[0], self.step_start_ns[step])
        return int(self.earlier_steps + step + left_out)

    def step_at(self, times_ns: NDArray[np.int64]) -> NDArray[np.intp]:
        """The latest step that had begun at each moment, or -1."""
        return np.searchsorted(self.step_start_ns, times_ns, side="right") - 1

    def as_reported(self, phase: NDArray[Any], is_validating: Mask) -> NDArray[Any]:
        """Recorded phases, changed in place to those under which the loop books their time."""
        if self.eval_is_forward:
            phase[phase == VALIDATION] = FORWARD
        phase[is_validating & np.isin(phase, _EVALUATION_WORK)] = VALIDATION
        return phase

    def with_a_step(self) -> "Loop":
        """The loop, taken as a single step if none was seen. Its phases hold either way."""
        if len(self.step_s):
            return self
        return replace(
            self,
            step_s=np.array([self.wall_s]),
            step_start_ns=np.array([self.start_ns]),
            step_phase_ns=(self.phase_s[None] * 1e9).astype(np.float32),
            step_flags=np.zeros(1, np.uint32),
        )


def _lie_in(
    times_ns: NDArray[np.int64], starts: NDArray[np.int64], ends: NDArray[np.int64], slack_ns: int
) -> Mask:
    if not len(starts):
        return np.zeros(len(times_ns), bool)
    latest = np.searchsorted(starts, times_ns, side="right") - 1
    is_inside: Mask = (latest >= 0) & (times_ns < ends[latest] - slack_ns)
    return is_inside


def find_loop(
    rows: Table, *, ended_normally: bool, suspensions: Sequence[Suspension] = ()
) -> Loop | None:
    flags = np.array(rows["flags"])
    trains = bool(has(flags, RowFlag.TRAINED).any())
    is_marked = bool(has(flags, RowFlag.MARKED).any())
    batches = rows["batches"].astype(np.int64)
    if not (trains or is_marked):
        _take_requests_for_batches(flags, batches)
    bounds = _bounds(flags, trains, is_marked)
    if not bounds:
        return None
    before, rows, flags = rows[: bounds.start], rows[bounds], flags[bounds]
    phase_ns = np.array(rows["phase_ns"])
    suspended_ns = sum(_remove_suspension(each, rows["start_ns"], phase_ns) for each in suspensions)
    batches = batches[bounds]
    evaluation = has(flags, RowFlag.EVALUATION)
    is_unexplained = evaluation[-1] and not flags[-1] & (_EVALUATED | RowFlag.MARKED)
    if trains and is_unexplained and batches[-1] == 1:
        # An epoch's first batch, on which the run stopped.
        evaluation[-1], flags[-1], phase_ns[-1, FORWARD] = False, 0, 0
    _bound_last_batches(phase_ns, batches, flags, evaluation)

    # Switching modes in most steps, or with no training at all, is part of the forward pass.
    mid_step = has(flags, RowFlag.EVALUATED_MID_STEP) & ~(evaluation & trains)
    eval_is_forward = bool(mid_step.sum() > has(flags, RowFlag.STEP).sum() / 2)
    if eval_is_forward:
        _rebook(phase_ns, mid_step, [VALIDATION], FORWARD)
    validating = evaluation & trains
    if validating.any():
        _rebook(phase_ns, validating, _EVALUATION_WORK, VALIDATION)
    row_ns = _row_totals(phase_ns)
    own_ns = np.where(validating, 0, row_ns - phase_ns[:, VALIDATION])
    samples = np.where(validating, 0, rows["samples"]).astype(np.int64)
    compiled = phase_ns[:, COMPILE] > 0

    if is_marked and has(flags, RowFlag.MARKED).any():  # a damaged mark may lie outside the loop
        stepless_ns = 0.0
        ends = np.flatnonzero(has(flags, RowFlag.MARKED)) + 1
        starts = np.concatenate(([0], ends[:-1]))
        used = slice(ends[-1])
        step_ns = np.add.reduceat(own_ns[used], starts)
        step_ns = np.where(step_ns > 0, step_ns, np.add.reduceat(row_ns[used], starts))
        step_flags = np.bitwise_or.reduceat(np.where(validating, 0, flags)[used], starts)
        step_samples = np.add.reduceat(samples[used], starts)
        step_compiled = np.logical_or.reduceat(compiled[used], starts)
        updates = int(has(step_flags, RowFlag.UPDATED).sum())
        step_start_ns = rows["start_ns"][starts]
        step_phase_ns = np.add.reduceat(phase_ns[used], starts)
    else:
        is_step = has(flags, RowFlag.STEP) if trains else evaluation & (batches > 0)
        if not ended_normally:
            _drop_unfinished_step(is_step, flags)
        stepless_ns = own_ns[has(flags, RowFlag.TRAINED) & ~has(flags, RowFlag.STEP)].sum()
        step_ns, step_flags = own_ns[is_step], flags[is_step]
        step_samples, step_compiled = samples[is_step], compiled[is_step]
        updates = min(int(has(flags, RowFlag.UPDATED).sum()), len(step_ns))
        step_start_ns, step_phase_ns = rows["start_ns"][is_step], phase_ns[is_step]

    total_ns = phase_ns.sum(axis=0, dtype=np.float64)
    unseen_ns = _unseen_start_ns(before, phase_ns, flags, step_ns)
    if unseen_ns:
        total_ns[FORWARD if flags[0] & RowFlag.TRAINED else OTHER] += unseen_ns
        step_ns[0] += unseen_ns
    validation_starts = rows["start_ns"][validating]
    start_ns = int(rows["start_ns"].min() - unseen_ns)
    return Loop(
        start_ns=start_ns,
        end_ns=start_ns + round(total_ns.sum()) + suspended_ns,
        phase_s=total_ns / 1e9,
        step_s=step_ns / 1e9,
        step_start_ns=np.maximum.accumulate(step_start_ns),
        step_phase_ns=step_phase_ns,
        step_flags=step_flags,
        step_samples=step_samples,
        step_compiled=step_compiled,
        updates=updates,
        checkpoints=int(np.count_nonzero(phase_ns[:, CHECKPOINT])),
        validation_batches=int(batches[validating].sum()),
        validation_ns=(validation_starts, validation_starts + row_ns[validating].astype(np.int64)),
        setup_batches=int(before["batches"].sum()),
        unexplained_batches=int(batches[validating & ~has(flags, _EVALUATED)].sum()),
        stepless_training_s=float(stepless_ns) / 1e9,
        batches_without_round=int(has(flags, RowFlag.NO_ROUND).sum()),
        steps_with_validation=int((has(flags, RowFlag.STEP) & (phase_ns[:, VALIDATION] > 0)).sum()),
        unbounded_s=float(phase_ns[-1, VALIDATION]) / 1e9 if flags[-1] & RowFlag.UNBOUNDED else 0.0,
        eval_is_forward=eval_is_forward,
        trains=trains,
        is_marked=is_marked,
    )


def _take_requests_for_batches(flags: NDArray[np.uint32], batches: NDArray[np.int64]) -> None:
    """Where nothing was fetched, calls of the model are an inference loop's batches. In place."""
    requests = has(flags, RowFlag.REQUEST)
    if has(flags, RowFlag.EVALUATION).any():
        return
    if (generating := requests & has(flags, RowFlag.ROLLED_OUT)).any():
        requests[: generating.argmax()] = False
    elif requests.sum() < _LEAST_REQUESTS:
        return
    flags[requests] |= np.uint32(RowFlag.EVALUATION)
    batches[requests] = 1


def _remove_suspension(
    pause: Suspension, starts_ns: NDArray[np.int64], phase_ns: NDArray[Any]
) -> int:
    """Take a pause out of the phase that is long enough to hold it. Return what was taken."""
    into_ns = pause.time_ns - pause.length_ns / 2 - starts_ns
    holds = (into_ns > 0) & (into_ns < _row_totals(phase_ns))
    for row in np.flatnonzero(holds)[:1]:
        times = phase_ns[row]
        if times.max() > _HOLDS_A_PAUSE * pause.length_ns:
            times[times.argmax()] = max(0, times.max() - pause.length_ns)
            return pause.length_ns
    return 0


def _rebook(times: NDArray[Any], rows: Mask, phases: list[int], to: int) -> None:
    """Move some rows' time from these phases to another, in place."""
    for phase in phases:
        times[rows, to] += times[rows, phase]
        times[rows, phase] = 0


def _row_totals(phase_ns: NDArray[np.float32]) -> Floats:
    totals: Floats = np.einsum("ij->i", phase_ns, dtype=np.float64)
    return totals


def _first(mask: Mask) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def _bounds(flags: NDArray[np.uint32], trains: bool, is_marked: bool) -> slice | None:
    """The loop's rows. Batches read before it, for a look or for statistics, are set-up."""
    for kind in (
        RowFlag.STEP | RowFlag.MARKED,
        RowFlag.TRAINED,
        RowFlag.EVALUATION,
        RowFlag.ROLLED_OUT,
    ):
        first = _first(has(flags, kind))
        if first is not None:
            break
    else:
        return None
    if trains or is_marked:
        leads = np.flatnonzero(has(flags[:first], RowFlag.LEAD))
        after_setup = int(leads[-1]) + 1 if len(leads) else 0
        opening = (
            RowFlag.ROLLED_OUT
            | RowFlag.DIFFERENTIATED
            | (_EVALUATED if trains else RowFlag.FETCHED | RowFlag.REQUEST)
        )
        early = _first(has(flags[after_setup:first], opening))
        first = first if early is None else after_setup + early
    else:
        first = _first(has(flags, _EVALUATED)) or first
    last = len(flags) - int((~has(flags, RowFlag.LEAD))[::-1].argmax())
    return slice(first, last)


def _bound_last_batches(
    phase_ns: NDArray[np.float32],
    batches: NDArray[np.int64],
    flags: NDArray[np.uint32],
    evaluation: Mask,
) -> None:
    """Correct, in place, the last evaluation batch before a `break`.

    No fetch shows where it ended, or whether it was used.
    """
    abandoned = evaluation & has(flags, RowFlag.ABANDONED)
    if not abandoned.any():
        return
    whole = evaluation & ~abandoned & (batches > 0)
    typical_ns = np.median(phase_ns[whole, FORWARD] / batches[whole]) if whole.any() else 0
    is_brief = phase_ns[:, FORWARD] <= _UNUSED_BATCH * typical_ns
    batches[abandoned & is_brief & ~has(flags, RowFlag.REQUEST)] = 0
    is_comparable = typical_ns or not flags[-1] & _EVALUATED
    is_too_long = phase_ns[-1, FORWARD] > _LONGEST_TYPICAL * typical_ns
    if flags[-1] & RowFlag.UNBOUNDED and is_comparable and is_too_long:
        phase_ns[-1, FORWARD] = typical_ns


def _drop_unfinished_step(is_step: Mask, flags: NDArray[np.uint32]) -> None:
    """Unmark a last step that was stopped before its optimizer, if all the others updated."""
    updated = has(flags[is_step], RowFlag.UPDATED)
    if len(updated) > 1 and is_step[-1] and not updated[-1] and updated[:-1].all():
        is_step[-1] = False


def _unseen_start_ns(
    before: Table, phase_ns: NDArray[np.float32], flags: NDArray[np.uint32], step_ns: Floats
) -> float:
    """How long the first step ran before its first event.

    With no fetch, nothing marks its start, so it is taken to have been typical.
    """
    if flags[0] & (RowFlag.FETCHED | RowFlag.ROLLED_OUT | RowFlag.REQUEST) or not (
        len(step_ns) and len(before)
    ):
        return 0
    if not before["flags"][-1] & RowFlag.LEAD:
        return 0
    lead_ns = float(before["phase_ns"][-1, OTHER])
    if flags[0] & RowFlag.TRAINED:
        times_ns = phase_ns[:_TYPICAL_OF_FIRST][
            has(flags[:_TYPICAL_OF_FIRST], RowFlag.TRAINED), FORWARD
        ]
    else:
        times_ns = step_ns[:_TYPICAL_OF_FIRST].astype(np.float32)
    if len(times_ns) < 2:
        return 0 if flags[0] & RowFlag.TRAINED else lead_ns
    seen_ns, typical_ns = float(times_ns[0]), float(np.median(times_ns[1:]))
    if seen_ns + lead_ns <= _LONGEST_TYPICAL * typical_ns:
        return lead_ns
    return min(lead_ns, max(0, typical_ns - seen_ns))
