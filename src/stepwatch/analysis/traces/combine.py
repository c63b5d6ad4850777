"""Puts reduced traces together into one report."""

from collections.abc import Iterator

import msgspec

from stepwatch._units import counted
from stepwatch.analysis.judging import WORTH_A_FINDING, verdict_on
from stepwatch.analysis.report import Finding
from stepwatch.analysis.traces.findings import communication, straggler
from stepwatch.analysis.traces.findings.job import Job
from stepwatch.analysis.traces.ranks import (
    Matching,
    RankCalls,
    collective_table,
    match_up,
    rank_table,
)
from stepwatch.analysis.traces.report import TraceReport
from stepwatch.analysis.traces.summary import Reduced

_NAMED_FILES = 3
_MOSTLY_PYTHON = 0.4


def combine(traces: list[Reduced], notes_on_files: list[str]) -> TraceReport:
    traces = sorted(traces, key=_place)
    ranked = [
        RankCalls(each.summary.rank, each.world_size, each.collectives)
        for each in traces
        if each.summary.rank is not None and not each.not_judged
    ]
    matching = match_up(ranked)
    job = Job(traces, matching.matches)
    late = list(straggler.find(job))
    findings = [
        *late,
        *communication.find(job),
        *_merged(job.traces, late[0].rank if late else None),
    ]
    findings = _blame_the_straggler(sorted(findings, key=lambda each: -(each.saving_share or 0)))
    return TraceReport(
        verdict=verdict_on(findings) if findings else _without_findings(traces),
        findings=findings,
        notes=[*notes_on_files, *_shared_notes(traces), *_rank_notes(traces, matching)],
        collectives=collective_table(matching.matches),
        rank_waits=rank_table(matching.matches),
        traces=[each.summary for each in traces],
    )


def _place(trace: Reduced) -> tuple[bool, int, int]:
    summary = trace.summary
    first_step = summary.step_phases[0].number if summary.steps else 0
    return summary.rank is None, summary.rank or 0, first_step * (summary.rank is not None)


def _merged(traces: list[Reduced], late_rank: int | None) -> Iterator[Finding]:
    """A cause that several traces have is one finding, weighed over their ranks' time.

    While all wait for one rank, only what that rank saves is saved.
    """
    alike: dict[str, list[tuple[Reduced, Finding]]] = {}
    for trace in traces:
        for finding in trace.findings:
            alike.setdefault(finding.kind, []).append((trace, finding))
    all_ranks = {each.summary.rank for each in traces}
    for group in alike.values():
        ranks = {trace.summary.rank for trace, _ in group}
        deciding = ranks if late_rank is None else {late_rank}
        own = [(trace, x) for trace, x in group if trace.summary.rank in deciding]
        wall_s = sum(each.wall_s for each in traces if each.summary.rank in deciding)
        share = sum((x.saving_share or 0) * trace.wall_s for trace, x in own) / wall_s
        if share < WORTH_A_FINDING:
            continue
        typical = min((x for _, x in own), key=lambda x: abs((x.saving_share or 0) - share))
        evidence = typical.evidence
        if 1 < len(group) < len(traces):
            evidence += f" It shows in {len(group):,} of {len(traces):,} traces."
        rank = next(iter(ranks)) if len(ranks) == 1 < len(all_ranks) else None
        yield msgspec.structs.replace(typical, rank=rank, saving_share=share, evidence=evidence)


def _blame_the_straggler(findings: list[Finding]) -> list[Finding]:
    """A fault of the late rank alone is why it is late, and not a second saving."""
    late = next((x for x in findings if x.kind == "straggler" and x.rank is not None), None)
    causes = [x for x in findings if late and x is not late and x.rank == late.rank]
    if not late or not causes:
        return findings
    cause = causes[0]
    explained = msgspec.structs.replace(
        late,
        where=cause.where,
        evidence=f"{late.evidence} On that rank: {cause.evidence}",
        advice=cause.advice,
    )
    return [explained if x is late else x for x in findings if x is not cause]


def _without_findings(traces: list[Reduced]) -> str:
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


def _shared_notes(traces: list[Reduced]) -> Iterator[str]:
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


def _rank_notes(traces: list[Reduced], matching: Matching) -> Iterator[str]:
    for reason, calls in matching.unmatched.most_common():
        yield f"Not matched across ranks: {counted(calls, 'collective')}, since {reason}."
    ranks = {rank for each in matching.matches for rank in each.ranks.tolist()}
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
