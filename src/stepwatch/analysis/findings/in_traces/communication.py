"""Collectives that no computation hides."""

from collections.abc import Iterator
from statistics import fmean

from stepwatch.analysis.savings import WORTH_A_FINDING, saving
from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.trace.costs import per_step
from stepwatch.analysis.trace.job import TracedJob
from stepwatch.system.units import counted, size

_MANY_CALLS = 50  # in a step
_SMALL_BYTES = 1_000_000


def find(job: TracedJob) -> Iterator[Finding]:
    traces = job.traces
    exposed_s = sum(each.communication_s for each in traces)
    waiting_s = sum(int(each.exposed_waiting_ns.sum()) for each in job.matches) / 1e9
    cost_s = exposed_s - waiting_s
    if not traces or (share := cost_s / sum(each.wall_s for each in traces)) < WORTH_A_FINDING:
        return
    steps = sum(each.summary.steps for each in traces)
    cost = per_step(cost_s, steps) if steps else per_step(cost_s / len(traces), 0)
    evidence = f"Collectives hold training up for {cost}, with no computation beside them."
    calls = [each for trace in traces for each in trace.collectives.values()]
    count = sum(len(each.size_bytes) for each in calls) / (steps or len(traces))
    sizes = [one for each in calls for one in each.size_bytes.tolist() if one >= 0]
    if count:
        evidence += f" A rank makes {counted(round(count), 'call')}{' a step' * bool(steps)}"
        evidence += f", of {size(fmean(sizes))} on average." if sizes else "."
    if job.has_unmatched:
        evidence += " Some may be waiting for a late rank, since not all could be matched."
    elif job.has_every_rank:
        evidence += " This is transfer: waiting for late ranks is left out."
    else:
        evidence += " Some may be waiting for a late rank: give every rank's trace to tell."

    is_small = count >= _MANY_CALLS and (not sizes or fmean(sizes) < _SMALL_BYTES)
    if is_small:
        advice = "Make fewer and larger calls: join tensors into buckets, as DDP does."
    elif any(each.summary.phases["backward"].total_s for each in traces):
        advice = (
            "Communicate less for each sample: use larger batches, accumulate gradients under "
            "no_sync(), or send them as bfloat16."
        )
    else:
        advice = "Spread the model over fewer ranks, or send less in each call."
    yield Finding("communication", None, None, saving(share), None, evidence, advice)
