"""Ranks that the others wait for."""

from collections import Counter
from statistics import fmean, median
from typing import NamedTuple

from stepwatch.analysis.savings import WORTH_A_FINDING, saving
from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.schema.trace import TraceSummary
from stepwatch.analysis.trace.costs import per_step
from stepwatch.analysis.trace.job import TracedJob
from stepwatch.store.rows import PHASES

_HARDLY_WAITS = 0.25  # of the longest wait of any rank
_MOST_LATE = 0.75  # of the ranks. Beyond that, the few others are only quick
_NAMED = 8


class Straggling(NamedTuple):
    finding: Finding
    late_ranks: set[int]  # empty if they take turns
    is_sure: bool


def find(job: TracedJob) -> Straggling | None:
    waited_s, exposed_s, times_last = Counter[int](), Counter[int](), Counter[int]()
    for match in job.steady_matches:
        for sums, table in ((waited_s, match.waiting_ns), (exposed_s, match.exposed_waiting_ns)):
            sums.update(dict(zip(match.ranks.tolist(), table.sum(axis=1) / 1e9, strict=True)))
        times_last.update(rank for rank in match.last.tolist() if rank >= 0)
    if not times_last:
        return None
    late = {
        x for x, seconds in waited_s.items() if seconds <= _HARDLY_WAITS * max(waited_s.values())
    }
    if len(late) > _MOST_LATE * len(waited_s) or not late & times_last.keys():
        late = set()
    cost_s = float(median(seconds for rank, seconds in exposed_s.items() if rank not in late))
    if (share := cost_s / job.steady_s) < WORTH_A_FINDING:
        return None

    cost = per_step(cost_s, job.steady_steps)
    if late:
        calls = sum(len(x.last) for x in job.steady_matches if late & set(x.ranks.tolist()))
        names = _names(sorted(late))
        evidence = (
            f"{names.capitalize()} {'comes' if len(late) == 1 else 'come'} last to "
            f"{sum(times_last[rank] for rank in late):,} of {calls:,} collectives, and the others "
            f"wait {cost}.{_slower_phase(job, late)}"
        )
        advice = f"Compare the data, host and device of {names} with the others'."
    else:
        evidence = (
            f"Ranks wait {cost} for the last one, which is not always the same: most often "
            f"{_names([rank for rank, _ in times_last.most_common(3)])}."
        )
        advice = "Give ranks batches of equal cost, and have them log and collect garbage together."
    if not job.has_left_out_a_start:
        evidence += " That is little to go by: the ranks may only have started profiling apart."
    rank = min(late) if len(late) == 1 else None
    finding = Finding("straggler", rank, None, saving(share), None, evidence, advice)
    return Straggling(finding, late, job.has_left_out_a_start)


def _names(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _NAMED:,} more" * (len(ranks) > _NAMED)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_NAMED]))}{more}"


def _slower_phase(job: TracedJob, late: set[int]) -> str:
    summaries = [each.summary for each in job.traces if each.summary.rank is not None]
    own = [each for each in summaries if each.rank in late]
    others = [each for each in summaries if each.rank not in late]
    extra_s = {
        phase: fmean(_cost_s(x, phase) for x in own) - median(_cost_s(x, phase) for x in others)
        for phase in PHASES
        if phase != "sync"
    }
    phase = max(extra_s, key=extra_s.__getitem__)
    if extra_s[phase] <= 0:
        return ""
    extra = per_step(extra_s[phase], min(1, own[0].steps))
    return f" The largest difference is in the phase '{phase}', at {extra}."


def _cost_s(summary: TraceSummary, name: str) -> float:
    """With a device, the host's time would include its waits for that."""
    phase = summary.phases[name]
    on_device_s = (phase.device_s or 0) + (phase.device_idle_s or 0)
    return (phase.total_s if phase.device_s is None else on_device_s) / max(1, summary.steps)
