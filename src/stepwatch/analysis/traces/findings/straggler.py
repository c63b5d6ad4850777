"""A rank that the others wait for."""

from collections.abc import Iterator
from statistics import fmean, median

from stepwatch.analysis.judging import WORTH_A_FINDING
from stepwatch.analysis.report import Finding
from stepwatch.analysis.traces.findings.costs import per_step
from stepwatch.analysis.traces.findings.job import Job
from stepwatch.analysis.traces.ranks import delays_ns
from stepwatch.analysis.traces.report import TraceSummary
from stepwatch.store.rows import PHASES

_ONE_RANK = 0.6  # of all waiting
_NAMED = 3


def find(job: Job) -> Iterator[Finding]:
    matches = job.steady_matches
    delays = delays_ns(matches, exposed=True)
    # Each group's ranks wait at the same time, so go by what one rank waits.
    waited_s = job.for_a_rank_s(matches, lambda x: x.of_the_others(x.exposed_waiting_ns))
    if not delays.total() or (share := waited_s / job.steady_s) < WORTH_A_FINDING:
        return
    blamed = [(rank, ns / delays.total()) for rank, ns in delays.most_common() if rank >= 0 and ns]
    if not blamed:
        return
    rank, part = blamed[0]
    steps = job.steady_steps
    if part >= _ONE_RANK:
        times = sum(int((each.last == rank).sum()) for each in matches)
        calls = sum(len(each.last) for each in matches if rank in each.ranks)
        evidence = (
            f"Rank {rank} comes last to {times:,} of {calls:,} collectives, and the others wait "
            f"{per_step(waited_s * part, steps)} for it.{_slower_phase(job, rank)}"
        )
        advice = f"Compare rank {rank}'s data, host and device with the others'."
        share *= part
    else:
        named = ", ".join(f"rank {each} for {part:.0%}" for each, part in blamed[:_NAMED])
        evidence = (
            f"Ranks wait {per_step(waited_s, steps)} for the last one, which is not always the "
            f"same: {named} of that time."
        )
        advice = "Give ranks batches of equal cost, and have them log and collect garbage together."
    if steps < 2:
        evidence += " One step is little to go by: ranks may have started profiling apart."
    yield Finding(
        "straggler",
        rank if part >= _ONE_RANK else None,
        None,
        min(1.0, share),
        None,
        evidence,
        advice,
    )


def _slower_phase(job: Job, rank: int) -> str:
    summaries = [each.summary for each in job.traces if each.summary.rank is not None]
    own = [each for each in summaries if each.rank == rank]
    others = [each for each in summaries if each.rank != rank]
    extra_s = {
        phase: fmean(_cost_s(x, phase) for x in own) - median(_cost_s(x, phase) for x in others)
        for phase in PHASES
        if phase != "sync"
    }
    phase = max(extra_s, key=extra_s.__getitem__)
    if extra_s[phase] <= 0:
        return ""
    extra = per_step(extra_s[phase], min(1, own[0].steps))
    return f" It differs most in the phase '{phase}', which costs it {extra} more."


def _cost_s(summary: TraceSummary, name: str) -> float:
    """With a device, the host's time would include its waits for that."""
    phase = summary.phases[name]
    on_device_s = (phase.device_s or 0) + (phase.device_idle_s or 0)
    return (phase.total_s if phase.device_s is None else on_device_s) / max(1, summary.steps)
