"""Ranks that the others wait for."""

from collections.abc import Iterator
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.findings._advice import Advice, edit, manual, option
from stepwatch.analysis.findings._kind import Cause, Check, Kind
from stepwatch.analysis.naming import located
from stepwatch.analysis.ranks.grid import Lateness, RankStepGrid
from stepwatch.analysis.ranks.job import RecordedJob, late_code
from stepwatch.analysis.run.culprit import where_of
from stepwatch.analysis.run.trainer_options import TrainerOptions
from stepwatch.analysis.savings import WORTH_A_FINDING
from stepwatch.analysis.schema.parts import Scaled, Where
from stepwatch.analysis.schema.trace import TraceSummary
from stepwatch.analysis.trace.costs import per_step
from stepwatch.analysis.trace.job import TracedJob
from stepwatch.store import rows
from stepwatch.store.rows import BACKWARD, FORWARD, PHASES
from stepwatch.system.units import counted, duration, listed

_A_LATE_STEP = 4  # a step counts as late from one part in so many of the large delays
_MOST_STEPS = 0.6  # from which a rank is late throughout, and no steps are singled out
_NAMED, _NAMED_IN_TURN = 8, 3  # ranks, which fit on a line

_PLACES = {
    None: "in forward and backward alike",
    rows.OTHER: "between steps",
    rows.GC: "in garbage collection",
    rows.OPTIMIZER: "in the optimizer",
}


class LateSteps(NamedTuple):
    """What a run shows, whose ranks are compared step by step."""

    lag: str  # how far behind the late ranks are, and in which steps
    hosts: list[str]
    example: int  # the rank whose extra time was looked at
    phase: int | None  # that has it. None if both passes do
    code: str | None  # the function that has it
    on_device: bool
    options: TrainerOptions


class LateArrivals(NamedTuple):
    """What traces show, whose ranks are compared collective by collective."""

    wait: str  # of a typical other rank
    times_last: int  # of the late ranks
    collectives: int  # that those take part in
    most_often: list[int]  # the ranks that come last
    slower_phase: tuple[str, str] | None  # its name, and by how much
    is_sure: bool  # that they did not only start profiling apart


class StragglerEvidence(NamedTuple):
    """Ranks that come last, and what waiting for them costs."""

    ranks: list[int]  # empty if they take turns
    share: float
    seen: LateSteps | LateArrivals
    stands_out: bool = False  # among so many steps that even a small share is no chance
    where: Where | None = None


def detect(late: StragglerEvidence) -> Iterator[Cause]:
    if late.share < WORTH_A_FINDING and not late.stands_out:
        return
    evidence, advice = _always_the_same(late) if late.ranks else _in_turn(late.seen)
    if isinstance(late.seen, LateArrivals) and not late.seen.is_sure:
        evidence += " That is little to go by: the ranks may only have started profiling apart."
    rank = late.ranks[0] if len(late.ranks) == 1 else None
    yield Cause(late.where, late.share, evidence, advice, rank)


def _always_the_same(late: StragglerEvidence) -> tuple[str, Advice]:
    seen, is_one = late.seen, len(late.ranks) == 1
    if isinstance(seen, LateArrivals):
        names = _names(late.ranks)
        evidence = (
            f"{names.capitalize()} {'comes' if is_one else 'come'} last to {seen.times_last:,} of "
            f"{seen.collectives:,} collectives, and the others wait {seen.wait}."
        )
        if slower := seen.slower_phase:
            evidence += f" The largest difference is in the phase '{slower[0]}', at {slower[1]}."
        return evidence, [manual(f"Compare the data, host and device of {names} with the others'.")]

    who = f"Rank {late.ranks[0]}" if is_one else f"Ranks {listed(late.ranks)}"
    whose = "The" if is_one else f"Rank {seen.example}'s"
    evidence = (
        f"{who} on {listed(seen.hosts)} {'is' if is_one else 'are'} {seen.lag}. "
        f"{whose} extra time is {_place(seen)}."
    )
    advice = edit("Take that work off the rank, or share it among all of them.")
    if seen.phase is None:
        part = "GPU" if seen.on_device else "machine"
        advice = manual(
            f"Unless its batches are larger, check its {part} for throttling and other jobs."
        )
    elif seen.phase == rows.VALIDATION:
        words = "Split the validation among all ranks, or run it less often."
        advice = edit(words, changes_results=True)
    elif seen.phase == rows.CHECKPOINT:
        advice = edit("Save less often, or with torch.distributed.checkpoint.async_save.")
    return evidence, [advice]


def _in_turn(seen: LateSteps | LateArrivals) -> tuple[str, Advice]:
    if isinstance(seen, LateArrivals):
        evidence = (
            f"Ranks wait {seen.wait} for the last one, which is not always the same: most often "
            f"{_names(seen.most_often)}."
        )
        even = edit("Give ranks batches of equal cost", changes_results=True)
        return evidence, [even, ", and ", edit("have them log and collect garbage together.")]

    evidence = (
        f"The rank that comes last changes from step to step, and is {seen.lag} on average. "
        f"Its extra time is mostly {_place(seen)}."
    )
    advice = edit("Do that work at the same steps on all ranks.")
    if seen.phase == rows.DATA:
        setting = f"{seen.options.loader_prefix}prefetch_factor"
        ahead = option(setting, None, Scaled(2), "a larger prefetch_factor")
        workers = edit("Give the loaders workers")
        return evidence, [workers, " and ", ahead, ", to ride out slow batches."]
    if seen.phase in (None, FORWARD, BACKWARD):
        words = (
            "Give all ranks the same work in a step: sort samples by length, or batch by tokens."
        )
        advice = edit(words, changes_results=True)
    elif seen.phase == rows.GC:
        advice = edit("Call gc.disable(), and gc.collect() at the same steps on all ranks.")
    elif seen.phase == rows.COMPILE:
        words = "Pad batches to a few shapes, so that ranks stop compiling at different steps."
        advice = edit(words, changes_results=True)
    return evidence, [advice]


def _place(seen: LateSteps) -> str:
    place = _PLACES.get(seen.phase) or f"in {PHASES[seen.phase or 0]}"
    return place + f", in {seen.code}" * bool(seen.code)


def _names(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _NAMED:,} more" * (len(ranks) > _NAMED)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_NAMED]))}{more}"


def _in_run(job: RecordedJob) -> Iterator[Cause]:
    if not (late := job.lateness):
        return
    grid, culprit = job.grid, late_code(job.grid, late, job.loops)
    where, code = where_of(culprit), str(culprit) if culprit else None
    # The rank's own finding also sees into its loader's workers.
    if job.reason and job.reason.where and (late.main_phase == rows.DATA or not where):
        where, code = job.reason.where, located(job.reason.where)
    ranks, example = (
        [grid.summaries[row] for row in sorted(late.rows)],
        grid.summaries[late.example],
    )
    seen = LateSteps(
        lag=_lag(grid, late) if ranks else f"{duration(late.late_s.mean())} behind",
        hosts=sorted({each.host for each in ranks}),
        example=example.rank,
        phase=late.main_phase,
        code=code,
        on_device=example.runs_behind,
        options=job.loops[0].options if job.loops else TrainerOptions(),
    )
    numbers = [each.rank for each in ranks]
    # `find_lateness` gives a smaller share only for a rank that is far outside the others' spread.
    yield from detect(StragglerEvidence(numbers, late.saving_share, seen, True, where))


def _lag(grid: RankStepGrid, late: Lateness) -> str:
    late_s, numbers = late.late_s, grid.numbers[late.since :]
    large_s = np.average(late_s, weights=np.maximum(late_s, 0) ** 2 + 1e-30)
    is_late = late_s > large_s / _A_LATE_STEP
    if is_late.mean() >= _MOST_STEPS or not is_late.any():
        since = "in all the latest steps" if grid.summaries[0].loops[0].first else "from the start"
        since = f"since step {numbers[0]:,}" if late.since else since
        return f"{duration(max(0, late_s.mean()))} a step behind the other ranks, {since}"
    steps, unit = numbers[is_late], "timed step" if grid.is_sampled else "step"
    return (
        f"{duration(late_s[is_late].mean())} behind the other ranks in "
        f"{counted(len(steps), unit)}, from step {steps[0]:,} to {steps[-1]:,}"
    )


def _in_traces(job: TracedJob) -> Iterator[Cause]:
    if not (late := job.late_ranks):
        return
    matches = [x for x in job.steady_matches if late.ranks & set(x.ranks.tolist())]
    seen = LateArrivals(
        wait=per_step(late.wait_s, job.steady_steps),
        times_last=sum(late.times_last[rank] for rank in late.ranks),
        collectives=sum(len(each.last) for each in matches),
        most_often=[rank for rank, _ in late.times_last.most_common(_NAMED_IN_TURN)],
        slower_phase=_slower_phase(job, late.ranks),
        is_sure=job.has_left_out_a_start,
    )
    yield from detect(StragglerEvidence(sorted(late.ranks), late.wait_s / job.steady_s, seen))


def _slower_phase(job: TracedJob, late: set[int]) -> tuple[str, str] | None:
    summaries = [each.summary for each in job.traces if each.summary.rank is not None]
    own = [each for each in summaries if each.rank in late]
    others = [each for each in summaries if each.rank not in late]
    if not (own and others):
        return None
    extra_s = {
        phase: fmean(_cost_s(x, phase) for x in own) - median(_cost_s(x, phase) for x in others)
        for phase in PHASES
        if phase != "sync"
    }
    phase = max(extra_s, key=extra_s.__getitem__)
    return (phase, per_step(extra_s[phase], min(1, own[0].steps))) if extra_s[phase] > 0 else None


def _cost_s(summary: TraceSummary, name: str) -> float:
    """With a device, the host's time would include its waits for that."""
    phase = summary.phases[name]
    on_device_s = (phase.device_s or 0) + (phase.device_idle_s or 0)
    return (phase.total_s if phase.device_s is None else on_device_s) / max(1, summary.steps)


KIND = Kind(
    name="straggler",
    title="A straggler",
    checks=[
        Check(
            RecordedJob,
            _in_run,
            when=f"The same ranks come last, and that costs {WORTH_A_FINDING:.0%} of the loop. "
            "Among 8 or more, also one that is 4% of a step late and far outside the others' "
            "spread. With `rank` null, also where the last rank changes from step to step, as with "
            "uneven batches or garbage collection",
            saving="The wait until the next slowest rank. If the last rank changes, the wait "
            "beyond the median rank's; for two ranks, half of the difference in their passes",
        ),
        Check(
            TracedJob,
            _in_traces,
            when="Ranks wait for others to arrive. Those that wait under a quarter of the longest "
            "are the late ones, and `rank` is set if there is one. A trace's first step is left "
            "out if it has others, since ranks start profiling apart",
            saving="A typical waiting rank's exposed waiting",
        ),
    ],
)
