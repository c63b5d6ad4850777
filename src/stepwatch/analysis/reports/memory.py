"""Adds to a report what its memory shows, and how it failed. Both go across stages."""

from collections import Counter

from msgspec.structs import replace

from stepwatch.analysis.findings import findings_in, hang, memory_growth, out_of_memory
from stepwatch.analysis.reports.run_analysis import RunAnalysis
from stepwatch.analysis.run.job_memory import JobMemory
from stepwatch.analysis.run.memory.summary import summarise_memory
from stepwatch.analysis.savings import verdict_on
from stepwatch.analysis.schema.parts import MemorySummary
from stepwatch.analysis.schema.run import RunReport


def memory_of(analysis: RunAnalysis) -> MemorySummary | None:
    """That of the rank with the highest peak."""
    hosts = Counter(rank[0].process.info.id.host for rank in analysis.ranks.ranks)
    found = [
        summarise_memory(each.process, each.loop, max(1, hosts[each.process.info.id.host]))
        for each in analysis.ranks.loops
        if each.loop.trains
    ]
    return max(filter(None, found), key=lambda x: (x.peak_bytes, bool(x.batch_times)), default=None)


def with_memory(report: RunReport, job: JobMemory) -> RunReport:
    notes = list(memory_growth.notes_on(job))
    found = list(findings_in(job, notes))
    report = replace(report, notes=[*dict.fromkeys(notes), *report.notes])
    if found or job.death:  # room that is running out is no room for a larger batch
        memory = report.memory and replace(report.memory, batch_times=None, largest_batch=None)
        report = replace(report, memory=memory, failure=job.death.failure if job.death else None)
    if not found:
        return _under_a_failure(report)
    if (first := found[0]).kind == out_of_memory.KIND.name:
        others = [each for each in found if each.holder not in (None, first.holder)]
        # Steps slow down as memory fills, and advice on speed often asks for more of it.
        notes = ["Speed is not judged in a run that ran out of memory.", *report.notes]
        verdict = "The run ran out of memory."
        return replace(report, verdict=verdict, findings=[first, *others], notes=notes)
    findings = [*found, *report.findings]
    verdict = report.verdict.replace(verdict_on(report.findings), verdict_on(findings))
    verdict = verdict if report.findings else verdict_on(found)
    return _under_a_failure(replace(report, findings=findings, verdict=verdict))


def _under_a_failure(report: RunReport) -> RunReport:
    """So that the verdict can't be read as one on the failure. That on a hang is."""
    if not report.failure or any(each.kind == hang.KIND.name for each in report.findings):
        return report
    return replace(report, verdict=f"The run failed. On the steps before that: {report.verdict}")
