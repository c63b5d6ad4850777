"""What a standstill changes in a run's report."""

from msgspec.structs import replace

from stepwatch.analysis.findings import findings_in
from stepwatch.analysis.findings.hang import MAX_GROUPS, by_place
from stepwatch.analysis.ranks.divergence import who
from stepwatch.analysis.ranks.job import UnfinishedJob
from stepwatch.analysis.ranks.position import RankPosition, side_by_side
from stepwatch.analysis.schema.parts import Steps
from stepwatch.analysis.schema.run import RunReport, Stalled, Thread
from stepwatch.analysis.stacks import Frame


def with_hang(report: RunReport, positions: list[RankPosition]) -> RunReport:
    """`positions` has each rank's latest process."""
    if report.status == "complete":
        return report
    positions = side_by_side(positions)
    found = list(findings_in(UnfinishedJob(positions, report.status)))
    if not (found or any(each.waits for each in positions)):
        return report
    if any(each.stall for each in positions):
        # The standstill is in some ranks' last step and not in others', and dwarfs the rest.
        note = "Phases may include the standstill, so no other cause is judged."
        report = replace(report, findings=[], rank_spread=None, notes=[note, *report.notes])
    groups = by_place(positions)
    stalled = list(map(_stalled, groups.values()))
    report = replace(report, stalled=stalled, steps=_finished_by_all(report, positions))
    if not found:
        places = "; ".join(
            [f"{who(group)} {place}" for place, group in groups.items()][:MAX_GROUPS]
        )
        return replace(report, verdict=f"Ranks wait for work that may well take long: {places}.")
    verdict = "The job stands still." if report.status == "running" else "The job did not finish."
    return replace(report, verdict=verdict, findings=[*found, *report.findings])


def _stalled(group: list[RankPosition]) -> Stalled:
    threads = [
        Thread(thread.name, [Frame(function, line, "").where for function, line in thread.frames])
        for thread in (group[0].stall.threads if group[0].stall else ())
    ]
    return Stalled(sorted(each.info.rank for each in group), threads)


def _finished_by_all(report: RunReport, positions: list[RankPosition]) -> Steps:
    """In place of means over ranks, some of which ran ahead."""
    steps, count = report.steps, int(report.steps.count)
    # Positions know only of the last attempt, and of steps that train.
    if report.attempts == 1 and any(each.steps for each in positions):
        count = min(count, *(each.steps for each in positions))
    return replace(
        steps,
        count=count,
        updates=min(count, int(steps.updates)),
        warmup_count=int(steps.warmup_count),
        window_count=int(steps.window_count),
        validation_batches=int(steps.validation_batches),
    )
