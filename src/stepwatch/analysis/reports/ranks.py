"""Adds to a report what its ranks show side by side."""

from collections.abc import Iterator

from msgspec.structs import replace

from stepwatch.analysis.findings import KINDS, findings_in, spikes, straggler
from stepwatch.analysis.naming import named_ranks
from stepwatch.analysis.ranks.drift import drift_note
from stepwatch.analysis.ranks.grid import Lateness, spread_of
from stepwatch.analysis.ranks.job import RankComparison, RecordedJob, has_work_of_its_own
from stepwatch.analysis.reports.diagnosis import Diagnosis, in_order, with_advice_of
from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.analysis.savings import WORTH_A_FINDING, verdict_on
from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.schema.run import RunReport
from stepwatch.system.units import listed

# Of the loop in waiting: more than a straggler and a transfer that are each too small to report.
_UNEXPLAINED = 2 * WORTH_A_FINDING


def with_ranks(
    report: RunReport,
    comparison: RankComparison,
    training_loops: list[LoopData],
    diagnosis: Diagnosis,
) -> RunReport:
    grid, findings = comparison.grid, report.findings
    notes = [*_notes(comparison), *report.notes]
    if comparison.schemes:
        findings = [replace(each, rank=None) for each in findings]
    if not grid:
        return replace(report, findings=findings, notes=notes)
    report = replace(report, rank_spread=spread_of(grid), notes=notes)
    if not diagnosis.is_judged:
        return report
    late, reason = comparison.lateness, None
    if late and late.may_be_drift and not has_work_of_its_own(grid, late, training_loops):
        report, late = replace(report, notes=[drift_note(grid, late), *report.notes]), None
    if late:
        own = diagnosis.by_rank.get(grid.summaries[late.example].rank, [])
        reason = next((each for each in own if _could_explain(each, late)), None)
        slow = {grid.summaries[row].rank for row in late.rows}
        others = [x for rank, found in diagnosis.by_rank.items() if rank not in slow for x in found]
        findings = [_as_on(others, x) if slow else x for x in _not_explained(findings, late)]
    is_whole = not comparison.missing and len(grid.summaries) == len(comparison.summaries)
    for found in findings_in(RecordedJob(grid, training_loops, is_whole, late, reason)):
        if found.kind != straggler.KIND.name:
            findings = [*findings, found]
        elif late and late.rows and reason and KINDS[reason.kind].advises_a_straggler:
            findings = [with_advice_of(found, reason), *findings]
        else:
            findings = [found, *findings]
    findings = in_order(findings)
    return replace(
        report, findings=findings, verdict=verdict_on(findings) if findings else _no_cause(report)
    )


def _no_cause(report: RunReport) -> str:
    sync = report.phases["sync"]
    share = sync.share if sync.device_s is None else sync.device_s / report.loop_s
    if share < _UNEXPLAINED:
        return report.verdict
    return f"Ranks wait for {share:.0%} of the loop, but no one rank or transfer explains that."


def _not_explained(findings: list[Finding], late: Lateness) -> list[Finding]:
    """What only some ranks have is the straggler's cause, or is hidden by waiting for it."""
    if late.rows:
        return [
            x
            for x in findings
            if KINDS[x.kind].is_threat
            or (x.rank is None and (len(late.rows) == 1 or not _could_explain(x, late)))
        ]
    # A rank's turn at being late is a slow step of its own, in whatever phase.
    return [x for x in findings if not _could_explain(x, late) and x.kind != spikes.KIND.name]


def _could_explain(finding: Finding, late: Lateness) -> bool:
    return late.main_phase in KINDS[finding.kind].phases


def _as_on(other_ranks: list[Finding], shared: Finding) -> Finding:
    """A straggler's excess is its own finding, and must not count in one that all ranks have."""
    alike = [x for x in other_ranks if (x.kind, x.where) == (shared.kind, shared.where)]
    if not alike or KINDS[shared.kind].is_threat:
        return shared
    return replace(in_order(alike)[len(alike) // 2], rank=None)


def _notes(comparison: RankComparison) -> Iterator[str]:
    grid, summaries = comparison.grid, comparison.summaries
    if comparison.schemes:
        yield (
            f"Not yet covered: {listed(comparison.schemes)}. Ranks differ by design there, or "
            "their waiting can't all be seen, so no rank is named and sync may be too small."
        )
    if missing := comparison.missing:
        yield (
            f"There are no steps from {named_ranks(missing)}. The report is on the rest. To add "
            "another node's, name its folder too, or give the job's URL."
        )
    if grid and (short := sorted({x.rank for x in summaries} - {x.rank for x in grid.summaries})):
        yield f"There are too few steps from {named_ranks(short)} to compare with the other ranks."
    if grid and not grid.wait_s.any():
        yield "No rank was seen to wait for another."
