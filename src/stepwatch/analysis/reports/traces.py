"""Puts reduced traces together into one report."""

from collections.abc import Iterator

from msgspec.structs import replace

from stepwatch.analysis.findings.in_traces import communication, straggler
from stepwatch.analysis.savings import WORTH_A_FINDING, verdict_on
from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.schema.trace import TraceReport
from stepwatch.analysis.trace.job import ReducedTrace, TracedJob
from stepwatch.analysis.trace.ranks import (
    Matching,
    RankCalls,
    collective_table,
    match_up,
    rank_table,
)
from stepwatch.system.units import counted

_NAMED_FILES = 3
_MOSTLY_PYTHON = 0.4


def combine(traces: list[ReducedTrace], notes_on_files: list[str]) -> TraceReport:
    traces = sorted(traces, key=_place)
    ranked = [
        RankCalls(each.summary.rank, each.world_size, each.collectives)
        for each in traces
        if each.summary.rank is not None and not each.not_judged
    ]
    matching = match_up(ranked)
    job = TracedJob(traces, matching)
    findings = [*communication.find(job), *_with_straggler(job.traces, straggler.find(job))]
    findings.sort(key=lambda each: -(each.saving_share or 0))
    return TraceReport(
        verdict=verdict_on(findings) if findings else _without_findings(traces),
        findings=findings,
        notes=[*notes_on_files, *_shared_notes(traces), *_rank_notes(traces, matching)],
        collectives=collective_table(matching.matches),
        rank_waits=rank_table(matching.matches),
        traces=[each.summary for each in traces],
    )


def _place(trace: ReducedTrace) -> tuple[bool, int, int]:
    summary = trace.summary
    first_step = summary.step_phases[0].number if summary.steps else 0
    return summary.rank is None, summary.rank or 0, first_step * (summary.rank is not None)


def _with_straggler(traces: list[ReducedTrace], late: straggler.Straggling | None) -> list[Finding]:
    """A fault that only the late ranks have is why they are late, and not a second saving."""
    merged = list(_merged(traces, late.late_ranks if late and late.is_sure else set()))
    findings = [finding for finding, _ in merged]
    if not late:
        return findings
    causes = [finding for finding, ranks in merged if ranks <= late.late_ranks]
    if not causes:
        return [late.finding, *findings]
    cause = max(causes, key=lambda each: each.saving_share or 0)
    evidence = f"{late.finding.evidence} {cause.evidence}"
    explained = replace(late.finding, where=cause.where, evidence=evidence, advice=cause.advice)
    return [explained, *(each for each in findings if each is not cause)]


def _merged(
    traces: list[ReducedTrace], late: set[int]
) -> Iterator[tuple[Finding, set[int | None]]]:
    """A cause that several traces have is one finding, weighed over their ranks' time.

    While all wait for the late ranks, only what those save is saved.
    """
    alike: dict[str, list[tuple[ReducedTrace, Finding]]] = {}
    for trace in traces:
        for finding in trace.findings:
            alike.setdefault(finding.kind, []).append((trace, finding))
    all_ranks = {each.summary.rank for each in traces}
    for group in alike.values():
        ranks = {trace.summary.rank for trace, _ in group}
        deciding = late or ranks
        own = [(trace, x) for trace, x in group if trace.summary.rank in deciding]
        wall_s = sum(each.wall_s for each in traces if each.summary.rank in deciding)
        share = sum((x.saving_share or 0) * trace.wall_s for trace, x in own) / wall_s
        if share < WORTH_A_FINDING:
            continue
        typical = min((x for _, x in own), key=lambda x: abs((x.saving_share or 0) - share))
        evidence = typical.evidence
        if late:
            evidence = f"On the late rank{'s' * (len(late) > 1)}: {evidence}"
        elif 1 < len(group) < len(traces):
            evidence += f" It shows in {len(group):,} of {len(traces):,} traces."
        rank = next(iter(ranks)) if len(ranks) == 1 < len(all_ranks) else None
        yield replace(typical, rank=rank, saving_share=share, evidence=evidence), ranks


def _without_findings(traces: list[ReducedTrace]) -> str:
    judged = [each for each in traces if not each.not_judged]
    if not judged:
        return f"No cause can be named, since {traces[0].not_judged}."
    devices = [device for each in judged for device in each.summary.devices]
    if span_s := sum(each.span_s for each in devices):
        share = sum(each.compute_s for each in devices) / span_s
        return f"No one cause is worth 10% of the time. The device computes for {share:.0%} of it."
    share = sum(each.python_s for each in judged) / sum(each.wall_s for each in judged)
    if share >= _MOSTLY_PYTHON:
        return (
            f"{share:.0%} of the time is outside any operator: Python, waiting, or the profiler's "
            "own cost. `stepwatch run` names the functions."
        )
    return "Nothing to change was found. The operators below show where the time goes."


def _shared_notes(traces: list[ReducedTrace]) -> Iterator[str]:
    files: dict[str, list[str]] = {}
    for trace in traces:
        unjudged = [f"No findings were made, since {trace.not_judged}."]
        is_exception = trace.not_judged and not all(each.not_judged for each in traces)
        for note in trace.notes + unjudged * bool(is_exception):
            files.setdefault(note, []).append(trace.summary.file)
    for note, names in files.items():
        more = f" and {len(names) - _NAMED_FILES:,} more" * (len(names) > _NAMED_FILES)
        named = ", ".join(names[:_NAMED_FILES]) + more
        yield note if len(names) == len(traces) else f"{named}: {note}"


def _rank_notes(traces: list[ReducedTrace], matching: Matching) -> Iterator[str]:
    for reason, calls in matching.unmatched.most_common():
        yield f"Not matched across ranks: {counted(calls, 'collective')}, since {reason}."
    ranks = matching.ranks
    world_size = max((x.world_size or 0 for x in traces if x.summary.rank in ranks), default=0)
    if len(ranks) < world_size:
        yield (
            f"Only {len(ranks):,} of {world_size:,} ranks were compared. Waiting for one of the "
            "others counts as transfer."
        )
    if sum(each.summary.rank is None and bool(each.collectives) for each in traces) > 1:
        yield "Traces that state no rank have their collectives left unmatched."
    if len({each.world_size for each in traces if each.world_size}) > 1:
        yield "The traces come from jobs of different sizes, and are best read apart."
