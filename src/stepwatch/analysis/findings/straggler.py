"""Says where a late rank spends its extra time, and what to do."""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from stepwatch.analysis.naming import located
from stepwatch.analysis.ranks.grid import RankStepGrid
from stepwatch.analysis.ranks.lateness import Lateness
from stepwatch.analysis.run.culprit import Culprit, find_culprit, where_of
from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.stacks import Stack
from stepwatch.store import rows
from stepwatch.store.rows import BACKWARD, FORWARD, PHASES
from stepwatch.system.units import counted, duration, listed

_FAR_MORE = 3  # times, which no difference between cores comes to

# The findings on one rank that explain time in each phase.
KINDS: dict[int | None, tuple[str, ...]] = {
    rows.DATA: ("input", "loader_startup"),
    FORWARD: ("host_code", "spikes", "slowdown", "input"),
    BACKWARD: ("host_code", "spikes", "slowdown"),
    rows.OPTIMIZER: ("optimizer", "spikes"),
    rows.VALIDATION: ("validation",),
    rows.CHECKPOINT: ("checkpoint",),
    rows.COMPILE: ("recompile",),
    rows.GC: ("gc",),
    rows.HOOKS: ("host_code",),
    rows.OTHER: ("host_code", "spikes", "slowdown", "checkpoint"),
}
_PLACES = {
    rows.OTHER: "between steps",
    rows.GC: "in garbage collection",
    rows.OPTIMIZER: "in the optimizer",
}
_IN_TURN = {
    rows.DATA: "Give the loaders workers and a larger prefetch_factor, to ride out slow batches.",
    rows.GC: "Call gc.disable(), and gc.collect() at the same steps on all ranks.",
    rows.COMPILE: "Pad batches to a few shapes, so that ranks stop compiling at different steps.",
}
_ALONE = {
    rows.VALIDATION: "Split the validation among all ranks, or run it less often.",
    rows.CHECKPOINT: "Save less often, or with torch.distributed.checkpoint.async_save.",
}


def straggler(
    grid: RankStepGrid, lateness: Lateness, subjects: list[LoopData], own: list[Finding]
) -> Finding:
    """`own` are the findings on the rank that shows the cause, judged alone."""
    phase = lateness.main_phase
    cause = next((each for each in own if each.kind in KINDS.get(phase, ())), None)
    example, typical = _example_and_typical(grid, lateness, subjects)
    culprit = None
    if example and phase is not None:
        culprit = _culprit(example, None if typical is example else typical, phase)
    where = where_of(culprit)
    place = (
        "in forward and backward alike"
        if phase is None
        else _PLACES.get(phase, f"in {PHASES[phase]}")
    )
    if cause and cause.where and (phase == rows.DATA or not where):  # which may be in a worker
        where, culprit = cause.where, None
        place += f", in {located(where)}"
    place += f", in {culprit}" * bool(culprit)

    if not lateness.rows:
        evidence = (
            f"The rank that comes last changes from step to step, and is "
            f"{duration(lateness.late_s.mean())} behind on average. "
            f"Its extra time is mostly {place}."
        )
        advice = (
            "Give all ranks the same work in a step: sort samples by length, or batch by tokens."
        )
        if phase not in (None, FORWARD, BACKWARD):
            advice = _IN_TURN.get(phase or 0, "Do that work at the same steps on all ranks.")
        return Finding("straggler", None, where, lateness.saving_share, None, evidence, advice)

    late = [grid.digests[row] for row in sorted(lateness.rows)]
    who = f"Rank {late[0].rank}" if len(late) == 1 else f"Ranks {listed([x.rank for x in late])}"
    whose = "The" if len(late) == 1 else f"Rank {grid.digests[lateness.example].rank}'s"
    evidence = (
        f"{who} on {listed(sorted({x.host for x in late}))} {'is' if len(late) == 1 else 'are'} "
        f"{_when(grid, lateness)}. {whose} extra time is {place}."
    )
    advice = "Take that work off the rank, or share it among all of them."
    if phase is None:
        part = "GPU" if grid.digests[lateness.example].runs_behind else "machine"
        advice = f"Unless its batches are larger, check its {part} for throttling and other jobs."
    elif phase in _ALONE:
        advice = _ALONE[phase]
    elif cause and cause.kind in ("input", "loader_startup", "gc", "recompile"):
        advice = cause.advice
    rank = late[0].rank if len(late) == 1 else None
    return Finding("straggler", rank, where, lateness.saving_share, None, evidence, advice)


def has_work_of_its_own(grid: RankStepGrid, lateness: Lateness, subjects: list[LoopData]) -> bool:
    """Whether its extra time is in functions that a typical rank hardly runs."""
    example, typical = _example_and_typical(grid, lateness, subjects)
    if not (example and typical) or lateness.main_phase is None:
        return False
    late_s, usual_s = (_by_function(each, lateness.main_phase) for each in (example, typical))
    own_s = sum(x for key, x in late_s.items() if x > _FAR_MORE * usual_s.get(key, 0))
    return own_s > 0.5 * lateness.saving_share * example.loop.wall_s


def _example_and_typical(
    grid: RankStepGrid, lateness: Lateness, subjects: list[LoopData]
) -> list[LoopData | None]:
    return [
        max(
            (x for x in subjects if x.process.info.rank == grid.digests[row].rank),
            key=lambda each: each.loop.wall_s,
            default=None,
        )
        for row in (lateness.example, lateness.typical)
    ]


def _by_function(subject: LoopData, phase: int) -> dict[Hashable, float]:
    return subject.samples.seconds_by(_innermost, subject.samples.in_phases(phase))


def _when(grid: RankStepGrid, lateness: Lateness) -> str:
    late_s, numbers = lateness.late_s, grid.numbers[lateness.since :]
    is_late = late_s > np.average(late_s, weights=np.maximum(late_s, 0) ** 2 + 1e-30) / 4
    if is_late.mean() >= 0.6 or not is_late.any():
        since = "in all the latest steps" if grid.digests[0].loops[0].first else "from the start"
        since = f"since step {numbers[0]:,}" if lateness.since else since
        return f"{duration(max(0, late_s.mean()))} a step behind the other ranks, {since}"
    steps, unit = numbers[is_late], "timed step" if grid.is_sampled else "step"
    return (
        f"{duration(late_s[is_late].mean())} behind the other ranks in "
        f"{counted(len(steps), unit)}, from step {steps[0]:,} to {steps[-1]:,}"
    )


def _culprit(late: LoopData, typical: LoopData | None, phase: int) -> Culprit | None:
    """The function that takes most beyond what it takes on a typical rank."""
    extra_s = Counter[Hashable]()
    for subject, sign in ((late, 1), (typical, -1)):
        if subject:
            by_function = _by_function(subject, phase)
            extra_s.update({key: sign * seconds for key, seconds in by_function.items()})
    samples, in_phase = late.samples, late.samples.in_phases(phase)
    key, seconds = next(iter(extra_s.most_common(1)), (None, 0))
    if key and seconds >= 0.5 * sum(each for each in extra_s.values() if each > 0):
        in_phase &= samples.where(lambda stack: _innermost(stack) == key)
    return find_culprit(samples, in_phase, lambda stack: stack.under_trainer)


def _innermost(stack: Stack) -> Hashable | None:
    own = stack.under_trainer.own
    return (own[-1].function.qualified_name, own[-1].function.line) if own else ()
