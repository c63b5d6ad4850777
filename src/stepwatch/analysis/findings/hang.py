"""A job that stands still, and ranks that went silent."""

from msgspec.structs import replace

from stepwatch.analysis.naming import named
from stepwatch.analysis.ranks.collectives import collective_called, collective_in
from stepwatch.analysis.ranks.divergence import (
    DivergenceCause,
    after_steps,
    called_from,
    find_divergence,
    who,
)
from stepwatch.analysis.ranks.position import RankPosition, side_by_side
from stepwatch.analysis.savings import THREATS
from stepwatch.analysis.schema.parts import Finding, Status, Steps, Where
from stepwatch.analysis.schema.run import RunReport, Stalled, Thread
from stepwatch.analysis.stacks import Frame
from stepwatch.store.liveness import is_alive
from stepwatch.store.rows import DATA
from stepwatch.system.units import counted, duration

_MAX_GROUPS = 4


def with_hang(report: RunReport, standings: list[RankPosition]) -> RunReport:
    """`standings` has each rank's latest process."""
    if report.status == "complete":
        return report
    standings = side_by_side(standings)
    hang = _find_hang(standings, report.status)
    if not (hang or any(each.waits for each in standings)):
        return report
    if any(each.stall for each in standings):
        # The standstill is in some ranks' last step and not in others', and dwarfs the rest.
        note = "Phases may include the standstill, so no other cause is judged."
        threats = [each for each in report.findings if each.kind in THREATS]
        report = replace(report, findings=threats, rank_spread=None, notes=[note, *report.notes])
    groups = _by_place(standings)
    stalled = list(map(_stalled, groups.values()))
    report = replace(report, stalled=stalled, steps=_finished_by_all(report, standings))
    if not hang:
        places = "; ".join(
            [f"{who(group)} {place}" for place, group in groups.items()][:_MAX_GROUPS]
        )
        return replace(report, verdict=f"Ranks wait for work that may well take long: {places}.")
    verdict = "The job stands still." if report.status == "running" else "The job did not finish."
    return replace(report, verdict=verdict, findings=[hang, *report.findings])


def _find_hang(standings: list[RankPosition], status: Status) -> Finding | None:
    if silent := [each for each in standings if _is_silent(each, standings, status)]:
        cause = _silence(silent, standings) if len(silent) < len(standings) else None
    elif _stands_still(standings):
        cause = _failure(standings) or _divergence(standings) or _standstill(standings)
    else:
        cause = None
    if not cause:
        return None
    evidence = f"{_capitalised(cause.evidence)}."
    if idle_s := max(each.idle_s for each in standings):
        evidence += f" Nothing has moved for over {duration(idle_s)}."
    rank = None
    if len(cause.suspects) == 1 < len(standings) and not any(x.has_schemes for x in standings):
        info = cause.suspects[0].info
        rank, evidence = info.rank, f"{evidence} Rank {info.rank} is on {info.id.host}."
    return Finding("hang", rank, cause.where, None, None, evidence, cause.advice)


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


def _is_silent(each: RankPosition, standings: list[RankPosition], status: Status) -> bool:
    if each.stall or each.has_ended or each.was_signalled:
        return False
    if status != "running" or is_alive(each.info.id) is False:
        return True
    return each.active_s < min((x.idle_s for x in standings if x.waits), default=0.0) / 3


def _stands_still(standings: list[RankPosition]) -> bool:
    """No rank is at work, or was until it was stopped."""
    return any(each.stall for each in standings) and all(
        each.stall or (each.has_ended and each.outcome != "interrupted") for each in standings
    )


def _silence(silent: list[RankPosition], standings: list[RankPosition]) -> DivergenceCause:
    parts = [f"{who(silent)} went silent {after_steps(silent)}", *_places(standings)]
    advice = "Look on its host for a SIGKILL, as from lack of memory, a crash, or a SIGSTOP."
    return DivergenceCause(silent, "; ".join(parts), None, advice)


def _failure(standings: list[RankPosition]) -> DivergenceCause | None:
    """Not once the waiting has timed out, which makes the other ranks fail too."""
    failed = [each for each in standings if each.outcome == "failed" and not each.stall]
    if not (failed and any(each.waits and each.outcome != "failed" for each in standings)):
        return None
    parts = [f"{who(failed)} failed {after_steps(failed)}", *_places(standings)]
    return DivergenceCause(failed, "; ".join(parts), None, "Fix the error in that rank's output.")


def _divergence(standings: list[RankPosition]) -> DivergenceCause | None:
    """It excuses nothing: a validation that is stuck in a collective will never end."""
    if any(each.has_schemes for each in standings) or not (cause := find_divergence(standings)):
        return None
    counts = [each.progress.collectives or 0 for each in standings]
    behind = [x for x in standings if x.progress.collectives == min(counts) < max(counts)]
    if not behind:
        return cause
    made = counted(min(counts), "collective")
    tally = f"{who(behind)} made {made}, and the furthest rank {max(counts):,}"
    return cause._replace(evidence=f"{cause.evidence}. {_capitalised(tally)}")


def _standstill(standings: list[RankPosition]) -> DivergenceCause | None:
    stalled = [each for each in standings if each.stall]
    is_stuck = (x.waits or (x.stall and x.stack.own and not x.stall.has_moved) for x in stalled)
    if any(each.is_excused for each in stalled) or not any(is_stuck):
        return None
    if any(each.outcome == "failed" and not each.stall for each in standings):
        return None  # it was at work when the others timed out
    suspects, parts = _suspects(stalled), _places(standings)
    if ended := [each for each in standings if not each.stall and any(x.waits for x in stalled)]:
        parts.append(f"{who(ended)} ended {after_steps(ended)}")
    evidence = "; ".join(parts)
    if len(standings) == 1:
        evidence = evidence.replace("rank 0 is", "the loop is")
    blamed = suspects or [each for each in stalled if not each.waits]
    return DivergenceCause(suspects or ended, evidence, _where(blamed or stalled), _advice(blamed))


def _suspects(stalled: list[RankPosition]) -> list[RankPosition]:
    outside = [each for each in stalled if not each.waits]
    if 0 < len(outside) < len(stalled):
        return outside
    # Where counts don't tell, the few that stand elsewhere than the rest.
    most = max(_by_place(stalled).values(), key=len)
    return [each for each in stalled if each not in most] if len(most) > len(stalled) / 2 else []


def _advice(blamed: list[RankPosition]) -> str:
    if all(each.waits for each in blamed):
        return "Check that every rank makes the same collective calls, and has as many batches."
    if _waits_for_a_batch(blamed[0]):
        return (
            "Fix what blocks the loader's worker. The table of workers' functions shows where it "
            "is, as does a run with num_workers=0."
        )
    return (
        "Fix what that line waits for, such as a file, a lock or a loop that never ends. --json "
        "has each thread's stack."
    )


def _by_place(standings: list[RankPosition]) -> dict[str, list[RankPosition]]:
    groups: dict[str, list[RankPosition]] = {}
    for each in standings:
        if each.stall:
            groups.setdefault(_place(each), []).append(each)
    return groups


def _places(standings: list[RankPosition]) -> list[str]:
    """Those that don't wait first, and then the smallest groups."""
    ordered = sorted(_by_place(standings).items(), key=lambda x: (x[1][0].waits, len(x[1])))
    parts = [
        f"{who(group)} {(('is', 'are'), ('waits', 'wait'))[group[0].waits][len(group) > 1]} {place}"
        for place, group in ordered[:_MAX_GROUPS]
    ]
    elsewhere = sum(len(group) for _, group in ordered[_MAX_GROUPS:])
    return parts + [f"{elsewhere:,} more are elsewhere"] * bool(elsewhere)


def _place(each: RankPosition) -> str:
    stack = each.stack.under_trainer
    frame = stack.innermost
    own = f"in {named(frame.function, frame.line)}" if frame else "in a thread that has ended"
    if each.is_leaving:
        return "in destroy_process_group"
    if each.is_in_collective:
        return f"in {collective_in(stack.frames) or 'a collective'}" + f", {own}" * bool(stack.own)
    if each.unanswered_from is not None:  # its own line is only where the host caught up
        for call in each.calls.get(each.unanswered_from, ()):
            return f"for an answer to {collective_called(call.name)}{called_from(call)}"
        return "for an answer to a collective"
    if _waits_for_a_batch(each):
        return f"waiting for a batch, {own}"
    return own + ", which holds the GIL" * bool(each.stall and each.stall.phase is None)


def _waits_for_a_batch(each: RankPosition) -> bool:
    return bool(each.stall and each.stall.phase == DATA and not each.stack.in_fetch)


def _where(group: list[RankPosition]) -> Where | None:
    first = group[0]
    if first.waits and not first.is_in_collective:
        return None
    own = first.stack.under_trainer.own
    return own[-1].where if own else None


def _stalled(group: list[RankPosition]) -> Stalled:
    threads = [
        Thread(thread.name, [Frame(function, line, "").where for function, line in thread.frames])
        for thread in (group[0].stall.threads if group[0].stall else ())
    ]
    return Stalled(sorted(each.info.rank for each in group), threads)


def _finished_by_all(report: RunReport, standings: list[RankPosition]) -> Steps:
    """In place of means over ranks, some of which ran ahead."""
    steps, count = report.steps, int(report.steps.count)
    # Standings know only of the last attempt, and of steps that train.
    if report.attempts == 1 and any(each.steps for each in standings):
        count = min(count, *(each.steps for each in standings))
    return replace(
        steps,
        count=count,
        updates=min(count, int(steps.updates)),
        warmup_count=int(steps.warmup_count),
        window_count=int(steps.window_count),
        validation_batches=int(steps.validation_batches),
    )
