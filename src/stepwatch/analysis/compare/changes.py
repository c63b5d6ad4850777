"""Compares two sides: what changed, what explains it, and whether it fails `--fail-above`."""

from collections.abc import Iterator
from statistics import median
from typing import Any, cast

from stepwatch.analysis.compare.estimates import Estimate, interval, mean_step, quiet_step
from stepwatch.analysis.compare.machine import FEW_STEPS, MachineEffect
from stepwatch.analysis.compare.pairing import paired
from stepwatch.analysis.compare.sides import MeasuredSide
from stepwatch.analysis.schema.comparison import (
    Change,
    Comparison,
    Difference,
    FigureChange,
    Gate,
    Side,
    StepChange,
    TrainingChange,
)
from stepwatch.analysis.schema.parts import WAITING
from stepwatch.system.errors import InputError
from stepwatch.system.units import counted, duration

_TABLES = ("phases", "device_phases", "functions", "worker_functions", "operators", "kernels")
_UNMEASURED = {
    "device_phases": "device times",
    "functions": "enough stack samples",
    "operators": "operators",
}
_CHANGES_A_STEP = ("samples a step", "steps an update", "ranks", "sequences at once")
_EXPLAINS = 0.4  # of the change, from which one part is named as its cause
_MERELY_MOVED = 2  # times the change. A part that grew more took its time over from another
_NOTICEABLE = 0.1  # a change of this share is mentioned even where noise could explain it
_STANDS_OUT = 0.25  # by which one training's change must differ from the usual one, to be named
_CHANCE = 0.05  # what the mix of parts can add to a step between two runs of one script


def compare(before: MeasuredSide, after: MeasuredSide, threshold: float | None) -> Comparison:
    for each in (before, after):
        has_a_whole = threshold is None and each.whole and each.whole.step_s.sum() > 0
        if not (each.step_s.sum() > 0 or has_a_whole):
            raise InputError(f"{each.path} has no steps to compare. `stepwatch report` says why")
    pair = paired(before, after)
    before, after = pair.before, pair.after
    for each in (before, after):
        if threshold is not None and len(each.step_s) < 2:
            raise InputError(
                f"{each.path} has one {_sample_of(each)} to compare, so its noise is unknown. "
                "Record more, or leave out --fail-above"
            )
    machine = MachineEffect(before, after)
    step = _step_change(mean_step(before.step_s), mean_step(after.step_s), machine)
    first, second = quiet_step(before.step_s), quiet_step(after.step_s)
    # The fastest tenth of a sweep is its smallest model, and no quiet spell of the machine.
    is_sweep = max(before.training_count, after.training_count) > 1
    quiet = _step_change(first, second, machine) if first and second and not is_sweep else None
    on_the_machine = [] if is_sweep and not pair.trainings else _on_the_machine(machine, step)
    tables = {name: _changes(name, before, after) for name in _TABLES}
    settings, figures = _differences(before, after), _figure_changes(before, after)
    trainings = [
        TrainingChange(
            number,
            _step_change(mean_step(old.step_s), mean_step(new.step_s), machine),
            _differences(old, new),
        )
        for number, old, new in pair.trainings
    ]
    own_share = max(min(step.change_share, machine.own_slowdown()), machine.hidden_slowdown())
    own_share *= own_share > _CHANCE
    is_failed = threshold is not None and (own_share > threshold or _fails(step, quiet, threshold))
    is_own = own_share > (_NOTICEABLE if threshold is None else min(_NOTICEABLE, threshold))
    verdict = _verdict(step, quiet, is_own, machine, tables, before)
    return Comparison(
        of=before.kind,
        before=_side(before),
        after=_side(after),
        verdict=f"{pair.caveat} {verdict}{_on_trainings(trainings, figures)}".lstrip(),
        step=step,
        quiet_step=quiet,
        gate=None if threshold is None else Gate(threshold, is_failed),
        settings=settings,
        notes=[*pair.notes, *_notes(before, after, settings), *on_the_machine],
        unit=before.unit,
        figures=figures,
        trainings=trainings,
        **cast(dict[str, Any], tables),
    )


def _side(side: MeasuredSide) -> Side:
    steps = len(side.step_s) if side.steps is None else side.steps
    return Side(side.path, steps, side.ranks, side.training_count)


def _sample_of(side: MeasuredSide) -> str:
    """What each of the times is of, from which the noise is judged."""
    return {"environment step": "rollout", "run": "run"}.get(side.unit, "step")


def _differences(before: MeasuredSide, after: MeasuredSide) -> list[Difference]:
    return [
        Difference(name, before.settings.get(name), after.settings.get(name))
        for name in before.settings | after.settings
        if before.settings.get(name) != after.settings.get(name)
    ]


def _figure_changes(before: MeasuredSide, after: MeasuredSide) -> list[FigureChange]:
    return [
        FigureChange(
            name,
            old.value,
            new.value,
            new.value / old.value - 1,
            old.is_estimate or new.is_estimate,
        )
        for name, old in before.figures.items()
        if (new := after.figures.get(name))
    ]


def _on_trainings(trainings: list[TrainingChange], figures: list[FigureChange]) -> str:
    """What the mean of a sweep's steps hides: one training that stands out, and the set-up."""
    text, by_name = "", {each.name: each for each in figures}
    if clear := [each for each in trainings if _direction(each.step)]:
        most = max(clear, key=lambda each: abs(each.step.change_share))
        usual = median(each.step.change_share for each in trainings)
        if abs(most.step.change_share - usual) > _STANDS_OUT:
            text += f" Training {most.training:,} changed most, and is {_said(most.step)}."
    if setup := by_name.get("setup_s"):
        moved_s = abs(setup.after - setup.before) * max(1, len(trainings) - 1)
        if moved_s > _CHANCE * by_name["loop_s"].before:
            text += " The set-up before a training, which is in no step, went from "
            text += f"{duration(setup.before)} to {duration(setup.after)}."
    return text


def _said(change: StepChange) -> str:
    return f"{abs(change.change_share):.1%} {'faster' if change.change_share < 0 else 'slower'}"


def _step_change(before: Estimate, after: Estimate, machine: MachineEffect) -> StepChange:
    ratio = after.seconds / before.seconds
    if not (ends := interval(before, after)):
        return StepChange(before.seconds, after.seconds, ratio - 1, None, None)
    shared = machine.part_of(ratio)
    low, high = ends[0] / max(shared, 1), ends[1] / min(shared, 1)
    return StepChange(before.seconds, after.seconds, ratio - 1, low - 1, high - 1)


def _changes(table: str, before: MeasuredSide, after: MeasuredSide) -> list[Change]:
    """The change in each row of a table, the largest first, either way."""
    old, new = before.tables.get(table, {}), after.tables.get(table, {})
    if not (old and new):
        return []
    pairs = {key: (old.get(key, 0.0), new.get(key, 0.0)) for key in old | new}
    changes = [
        Change(*key, first, second, second - first) for key, (first, second) in pairs.items()
    ]
    return sorted(changes, key=lambda each: -abs(each.change_s))


def _direction(change: StepChange | None) -> int:
    """1 for slower, -1 for faster, and 0 within the noise."""
    if not change or change.low_share is None or change.high_share is None:
        return 0
    return (change.low_share > 0) - (change.high_share < 0)


def _fails(step: StepChange, quiet: StepChange | None, threshold: float) -> bool:
    deciding = quiet or step
    if deciding.change_share > threshold and _direction(deciding) > 0 and _direction(step) >= 0:
        return True
    # Steps that grow ever slower leave the quiet pace alone. So does a busy machine, which is
    # why all of the interval must be past the threshold here.
    return (step.low_share or 0) > threshold


def _verdict(
    step: StepChange,
    quiet: StepChange | None,
    is_own: bool,
    machine: MachineEffect,
    tables: dict[str, list[Change]],
    side: MeasuredSide,
) -> str:
    one = "a step is" if side.unit == "step" else "the loop is"
    many = "tokens are" if side.unit == "generated token" else f"{_sample_of(side)}s are"
    if step.low_share is None:
        text = f"The change is {step.change_share:+.1%}, but one {_sample_of(side)} says nothing "
        return f"{text}about the noise."
    overall, at_best = _direction(step), _direction(quiet)
    level_s = step.after_s / machine.pace
    level = StepChange(step.before_s, level_s, level_s / step.before_s - 1, None, None)
    if is_own and at_best <= 0:
        text = f"On average {one} {_said(step)}"
        if machine.pace < 1 - _CHANCE:
            text += ". Most phases ran faster alike, as on a less busy machine, and against "
            text += f"those it is {_said(level)}."
        else:
            is_in_part = quiet and quiet.change_share < step.change_share / 2
            text += ", in part of the run." if is_in_part else "."
        return text + _cause(step, level if level.change_share > 0 else step, tables)
    if not overall and not at_best and abs(step.change_share) > _NOTICEABLE:
        is_even = abs(machine.part_of(1 + step.change_share) - 1) > abs(step.change_share) / 2
        text = f"Inconclusive: {many} {_said(step)}, but vary so much that this may be noise."
        return text + " The main phases changed alike, as they do on a busy machine." * is_even
    if not overall and not at_best:
        return "No change beyond the noise."
    if quiet and overall != at_best:
        noise = [", which is within the noise" * (not each) for each in (overall, at_best)]
        text = f"At their quiet pace {many} {_said(quiet)}{noise[1]}. On average they are "
        text += f"{_said(step)}{noise[0]}."
    else:
        text = f"{one.capitalize()} {_said(step)}."
    deciding = quiet if quiet and at_best else step
    is_uneven = machine.pace != 1 and deciding.change_share > 0 and level.change_share > _NOTICEABLE
    return text + _cause(step, level if is_uneven else deciding, tables)


def _cause(step: StepChange, deciding: StepChange, tables: dict[str, list[Change]]) -> str:
    """A sentence on the largest part of the change, or nothing.

    Each side is first brought to the deciding pace, or a busy machine would blame the largest part.
    """

    def part(change: Change) -> float:
        after_s = change.after_s * deciding.after_s / step.after_s
        change_s = after_s - change.before_s * deciding.before_s / step.before_s
        return change_s / (deciding.after_s - deciding.before_s)

    def largest(*names: str) -> Iterator[Change]:
        causes = ([each for each in tables[name] if each.name != WAITING] for name in names)
        tops = (max(changes, key=part) for changes in causes if changes)
        return (each for each in tops if _EXPLAINS <= part(each) < _MERELY_MOVED)

    def with_times(change: Change) -> str:
        place = f" ({change.file})" if change.file else ""
        times = f"from {duration(change.before_s)} to {duration(change.after_s)}"
        return f"{change.name}{place}, which went {times}"

    phase = next(largest("device_phases", "phases"), None)
    in_workers = ["worker_functions"] * bool(phase and phase.name == "data")
    first = ["kernels"] * bool(tables["device_phases"] and not in_workers)
    if cause := next(largest(*first, *in_workers, "functions", "kernels", "operators"), None):
        return f" The largest part is {with_times(cause)}."
    return f" The largest part is {with_times(phase)}." if phase else ""


def _on_the_machine(machine: MachineEffect, step: StepChange) -> Iterator[str]:
    if min(machine.swing - 1, abs(step.change_share)) <= _CHANCE:
        return
    swung = f"The pace swung by {machine.swing - 1:.0%} within a run"
    again = "Record both again on a quiet machine."
    if abs(machine.part_of(1 + step.change_share) - 1) > _CHANCE:
        yield f"{swung}, so the change that all phases share may be the machine's. {again}"
    elif not machine.can_be_told:
        yield f"{swung}, and with one phase the machine's change looks like the code's. {again}"


def _notes(before: MeasuredSide, after: MeasuredSide, settings: list[Difference]) -> Iterator[str]:
    yield from before.notes + after.notes
    for each in settings:
        if each.name in _CHANGES_A_STEP and each.before and each.after and before.unit == "step":
            yield (
                f"A step is not the same work on both sides: {each.name} went from {each.before} "
                f"to {each.after}. Compare samples a second too."
            )
    if (steps := min(len(before.step_s), len(after.step_s))) < FEW_STEPS and before.unit != "run":
        few = counted(steps, _sample_of(before))
        yield f"One side has only {few} to compare, so the noise is a guess."
    for table, what in _UNMEASURED.items():
        lacking = [each.path for each in (before, after) if not each.tables.get(table)]
        if len(lacking) == 1:
            yield f"Not compared, since {lacking[0]} lacks them: {what}."
    old_s, new_s = before.validation_s, after.validation_s
    if old_s and new_s and abs(new_s / old_s - 1) > _NOTICEABLE:
        yield (
            f"Validation is no part of a step. A batch of it went from {duration(old_s)} to "
            f"{duration(new_s)}."
        )
