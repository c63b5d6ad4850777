"""Cuts a thread's rows where one training ends and another begins, and finds the set-up between.

Models whose updates overlap in time, as a generator's and a critic's do, are one training.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.run.loop import Mask, has
from stepwatch.analysis.run.rank_loops import ProcessLoop, RankLoops
from stepwatch.analysis.run.samples import Samples, thread_samples
from stepwatch.analysis.stacks import Stack
from stepwatch.store.reader import StoredProcess, Table
from stepwatch.store.records import Model
from stepwatch.store.rows import (
    BACKWARD,
    END_OF_TIME_NS,
    FORWARD,
    GC,
    OPTIMIZER,
    OTHER,
    VALIDATION,
    RowFlag,
)

# Shorter trainings are the inner loops of one, as in meta-learning. More take minutes to judge.
_LEAST_STEPS, _MAX_TRAININGS = 5, 512
_UNDECIDED = 0.1  # of a vote for set-up, since a library that runs the sweep shows no side
_GAPS = [OTHER, VALIDATION, FORWARD, GC]  # where set-up is booked until it is known for that


class TrainingRows(NamedTuple):
    """The rows of one training, without the set-up of the next."""

    rows: Table
    models: tuple[Model, ...]
    updates_ns: tuple[int, int] | None
    since_ns: int  # before which nothing is its own


class Setup(NamedTuple):
    """What ran between two trainings to prepare the later one, which is `before`."""

    before: ProcessLoop
    total_s: float
    samples: Samples


class Sweep(NamedTuple):
    """The set-ups between a run's trainings, with the time of those and all loops together."""

    setups: list[Setup]
    wall_s: float
    first: Samples | None  # of the start-up, which holds the first training's set-up


class _Together(NamedTuple):
    """Models that are trained together, with the first and the last of their updates."""

    models: tuple[Model, ...]
    first_ns: int
    last_ns: int


def split_by_training(process: StoredProcess, thread: int) -> Iterator[TrainingRows]:
    rows = process.threads[thread].rows
    starts = np.maximum.accumulate(rows["start_ns"])
    groups = _trained_in(process, rows) if len(rows) else []
    cuts = [_first_row(rows, starts, *pair) for pair in pairwise(groups)]
    steps = (
        [has(each["flags"], RowFlag.STEP).sum() for each in np.split(rows, cuts)] if cuts else []
    )
    if len(groups) > _MAX_TRAININGS or (steps and np.median(steps) < _LEAST_STEPS):
        groups, cuts = [_joined(groups)], []
    if not groups:
        yield TrainingRows(rows, (), None, -END_OF_TIME_NS)
        return
    for index, (group, own) in enumerate(zip(groups, np.split(rows, cuts), strict=True)):
        if index < len(cuts) and len(own):
            own = _without_setup(process, thread, own, group, groups[index + 1])
        since_ns = -END_OF_TIME_NS
        if index:
            since_ns = max(groups[index - 1].last_ns, group.models[0].time_ns)
        yield TrainingRows(own, group.models, (group.first_ns, group.last_ns), since_ns)


def trainings_before(each: ProcessLoop) -> int:
    """From the times of all models' updates, which are kept when old steps are dropped."""
    if not each.loop.updates_ns:
        return 0
    return sum(x.first_ns < each.loop.updates_ns[0] for x in _trained_together(each.process))


def _trained_in(process: StoredProcess, rows: Table) -> list[_Together]:
    if not process.model_updates or not has(rows["flags"], RowFlag.TRAINED).any():
        return []
    since_ns, until_ns = int(rows["start_ns"][0]), _end_ns(rows)
    begun = [each for each in _trained_together(process) if each.first_ns <= until_ns]
    # Updates are written less often than rows, so a live run's last ones are later than is known.
    return [each for each in begun if each.last_ns >= since_ns] or begun[-1:]


def _trained_together(process: StoredProcess) -> list[_Together]:
    models = {each.number: each for each in process.models}
    used: dict[int, _Together] = {}
    for each in process.model_updates:
        if each.number in models:
            first_ns = used[each.number].first_ns if each.number in used else each.first_ns
            used[each.number] = _Together((models[each.number],), first_ns, each.last_ns)
    groups: list[_Together] = []
    for together in sorted(used.values(), key=lambda each: each.first_ns):
        if groups and together.first_ns <= groups[-1].last_ns:
            together = _joined([groups.pop(), together])
        groups.append(together)
    return groups


def _joined(groups: list[_Together]) -> _Together:
    models = tuple(model for each in groups for model in each.models)
    return _Together(models, groups[0].first_ns, max(each.last_ns for each in groups))


def _end_ns(rows: Table) -> int:
    return int(rows["start_ns"][-1]) + round(float(rows["phase_ns"][-1].sum(dtype=np.float64)))


def _first_row(rows: Table, starts: Table, earlier: _Together, later: _Together) -> int:
    after, updating = np.searchsorted(starts, [earlier.last_ns, later.first_ns]).tolist()
    leads = np.flatnonzero(has(rows["flags"][after:updating], RowFlag.LEAD))
    built = int(np.searchsorted(starts, later.models[0].time_ns))
    return int(after + leads[0] if len(leads) else max(after, min(built, updating - 1)))


def _without_setup(
    process: StoredProcess, thread: int, rows: Table, own: _Together, later: _Together
) -> Table:
    end_ns = _end_ns(rows)
    gap = thread_samples([process], thread, own.last_ns, end_ns)
    if len(gap):
        is_setup = _is_setup(process, thread, gap, (own.first_ns, own.last_ns), later[1:])
        if not is_setup.any():
            return rows
        cut_ns = int(gap.time_ns[is_setup][0] - gap.weight_s[is_setup][0] * 1e9 / 2)
    else:
        cut_ns = end_ns - int(rows["phase_ns"][-1, OTHER])
    rows = rows[rows["start_ns"] < max(cut_ns, own.last_ns)].copy()
    if len(rows):
        times, excess_ns = rows["phase_ns"][-1], float(_end_ns(rows) - cut_ns)
        for phase in sorted(_GAPS, key=lambda each: -float(times[each])):
            taken_ns = min(max(0.0, excess_ns), float(times[phase]))
            times[phase], excess_ns = times[phase] - taken_ns, excess_ns - taken_ns
    return rows


def _is_setup(
    process: StoredProcess,
    thread: int,
    gap: Samples,
    earlier_ns: tuple[int, int],
    later_ns: tuple[int, int],
) -> Mask:
    """The samples from where the code above the loop begins to run, and not that below it."""
    earlier, later = (_training_stack(process, thread, *each) for each in (earlier_ns, later_ns))

    def side(stack: Stack) -> int:
        """A model's call is an evaluation, unless it stands above the loop that has ended too."""
        return _side(stack, (earlier if stack.in_model else later) or earlier or later)

    sides = np.array([side(stack) for stack in gap.stacks], np.int64)[gap.stack]
    votes = np.cumsum(np.where(sides, -sides, _UNDECIDED)[::-1])[::-1]
    is_setup: Mask = (np.arange(len(gap)) >= votes.argmax()) & (votes.max() > 0)
    return is_setup


def _training_stack(process: StoredProcess, thread: int, since: int, until: int) -> Stack | None:
    samples = thread_samples([process], thread, since, until)
    training = samples.in_phases(BACKWARD, OPTIMIZER)
    chosen = training if training.any() else np.ones(len(samples), bool)
    return next(iter(samples.seconds_by(lambda stack: stack, chosen)), None)


def _side(stack: Stack, loop: Stack | None) -> int:
    """-1 on a line above the one that leads to the loop, 1 below it, and 0 if that is not known."""
    for frame, other in zip(stack.own, loop.own if loop else (), strict=False):
        if frame.function != other.function:  # on one line, as in `train(load())`
            return 1 if stack.in_model else -1
        if frame.line != other.line:
            return -1 if frame.line < other.line else 1
    return 0


def setups_between(ranks: RankLoops, processes: list[StoredProcess]) -> list[Setup]:
    return [
        _setup(earlier, later, processes)
        for rank in ranks.ranks
        for earlier, later in pairwise(rank)
        if earlier.training != later.training and earlier.process.info.id == later.process.info.id
    ]


def first_setup(ranks: RankLoops, processes: list[StoredProcess]) -> Samples | None:
    for each in ranks.loops[:1]:
        parts = [x for x in processes if x.info.id == each.process.info.id]
        return thread_samples(parts, each.thread_number, -END_OF_TIME_NS, each.loop.start_ns)
    return None


def _setup(earlier: ProcessLoop, later: ProcessLoop, processes: list[StoredProcess]) -> Setup:
    since_ns, until_ns = earlier.loop.end_ns, later.loop.start_ns
    parts = [each for each in processes if each.info.id == later.process.info.id]
    samples = thread_samples(parts, later.thread_number, since_ns, until_ns)
    samples.phase[:] = OTHER
    total_s, sampled_s = max(0, until_ns - since_ns) / 1e9, float(samples.weight_s.sum())
    if earlier.process is not later.process:  # a trainer's other stages may lie between
        stack = _training_stack(earlier.process, earlier.thread_number, *_bounds(earlier))
        samples.weight_s[samples.where(lambda each: _side(each, stack) > 0)] = 0
        return Setup(later, min(total_s, float(samples.weight_s.sum())), samples)
    samples.weight_s *= total_s / (sampled_s or 1)
    return Setup(later, total_s, samples)


def _bounds(each: ProcessLoop) -> tuple[int, int]:
    return each.loop.start_ns, each.loop.end_ns
