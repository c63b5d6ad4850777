"""A job that stands still, and ranks that went silent."""

from collections.abc import Iterator

from stepwatch.analysis.findings._advice import Advice, edit, manual, option
from stepwatch.analysis.findings._kind import Cause, Check, Kind
from stepwatch.analysis.naming import named
from stepwatch.analysis.ranks.collectives import collective_called, collective_in
from stepwatch.analysis.ranks.divergence import (
    DivergenceCause,
    Mistake,
    after_steps,
    called_from,
    find_divergence,
    who,
)
from stepwatch.analysis.ranks.job import UnfinishedJob
from stepwatch.analysis.ranks.position import RankPosition
from stepwatch.analysis.schema.parts import Status, Where
from stepwatch.store.liveness import is_alive
from stepwatch.store.rows import DATA
from stepwatch.system.units import counted, duration

MAX_GROUPS = 4  # of ranks at different places, which one sentence can hold
_WENT_QUIET = 3  # a rank that wrote for under one part in so many of the others' wait is silent

_SAME_CALLS = edit(
    "Make every rank call the same collectives in the same order: move the call out of any "
    "condition that differs between ranks.",
    changes_results=True,
)
_ADVICE: dict[Mistake, Advice] = {
    "silent": [
        manual("Look on its host for a SIGKILL, as from lack of memory, a crash, or a SIGSTOP.")
    ],
    "failed": [manual("Fix the error in that rank's output.")],
    "skipped a batch": [
        edit(
            "Skip a batch on all ranks or on none: all-reduce the decision first, and then act on "
            "it.",
            changes_results=True,
        )
    ],
    "left early": [
        "Give every rank the same number of batches, with DistributedSampler and ",
        option("drop_last", None, True, changes_results=True),
        ", or ",
        edit("run the loop under DDP's join()."),
        " ",
        edit("If a rank breaks out early, have all decide that together.", changes_results=True),
    ],
    "ran alone": [
        edit("Call model.module where only some ranks run the model, or validate on all ranks.")
    ],
    "other calls": [_SAME_CALLS],
    "other calls, or left early": [
        _SAME_CALLS,
        " ",
        manual("Check too that all have the same number of batches."),
    ],
    "all wait": [
        manual("Check that every rank makes the same collective calls, and has as many batches.")
    ],
    "stuck in a worker": [
        edit("Fix what blocks the loader's worker."),
        " The table of workers' functions shows where it is, as does a run with num_workers=0.",
    ],
    "stuck": [
        edit("Fix what that line waits for, such as a file, a lock or a loop that never ends."),
        " --json has each thread's stack.",
    ],
}


def detect(job: UnfinishedJob) -> Iterator[Cause]:
    positions, status = job
    if silent := [each for each in positions if _is_silent(each, positions, status)]:
        cause = _silence(silent, positions) if len(silent) < len(positions) else None
    elif _stands_still(positions):
        cause = _failure(positions) or _divergence(positions) or _standstill(positions)
    else:
        cause = None
    if not cause:
        return
    evidence = f"{_capitalised(cause.evidence)}."
    if idle_s := max(each.idle_s for each in positions):
        evidence += f" Nothing has moved for over {duration(idle_s)}."
    rank = None
    if len(cause.suspects) == 1 < len(positions) and not any(x.has_schemes for x in positions):
        info = cause.suspects[0].info
        rank, evidence = info.rank, f"{evidence} Rank {info.rank} is on {info.id.host}."
    yield Cause(cause.where, None, evidence, _ADVICE[cause.mistake], rank)


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


def _is_silent(each: RankPosition, positions: list[RankPosition], status: Status) -> bool:
    if each.stall or each.has_ended or each.was_signalled:
        return False
    if status != "running" or is_alive(each.info.id) is False:
        return True
    return each.active_s < min((x.idle_s for x in positions if x.waits), default=0.0) / _WENT_QUIET


def _stands_still(positions: list[RankPosition]) -> bool:
    """No rank is at work, or was until it was stopped."""
    return any(each.stall for each in positions) and all(
        each.stall or (each.has_ended and each.outcome != "interrupted") for each in positions
    )


def _silence(silent: list[RankPosition], positions: list[RankPosition]) -> DivergenceCause:
    parts = [f"{who(silent)} went silent {after_steps(silent)}", *_places(positions)]
    return DivergenceCause(silent, "; ".join(parts), None, "silent")


def _failure(positions: list[RankPosition]) -> DivergenceCause | None:
    """Not once the waiting has timed out, which makes the other ranks fail too."""
    failed = [each for each in positions if each.outcome == "failed" and not each.stall]
    if not (failed and any(each.waits and each.outcome != "failed" for each in positions)):
        return None
    parts = [f"{who(failed)} failed {after_steps(failed)}", *_places(positions)]
    return DivergenceCause(failed, "; ".join(parts), None, "failed")


def _divergence(positions: list[RankPosition]) -> DivergenceCause | None:
    """It excuses nothing: a validation that is stuck in a collective will never end."""
    if any(each.has_schemes for each in positions) or not (cause := find_divergence(positions)):
        return None
    counts = [each.progress.collectives or 0 for each in positions]
    behind = [x for x in positions if x.progress.collectives == min(counts) < max(counts)]
    if not behind:
        return cause
    made = counted(min(counts), "collective")
    tally = f"{who(behind)} made {made}, and the furthest rank {max(counts):,}"
    return cause._replace(evidence=f"{cause.evidence}. {_capitalised(tally)}")


def _standstill(positions: list[RankPosition]) -> DivergenceCause | None:
    stalled = [each for each in positions if each.stall]
    is_stuck = (x.waits or (x.stall and x.stack.own and not x.stall.has_moved) for x in stalled)
    if any(each.is_excused for each in stalled) or not any(is_stuck):
        return None
    if any(each.outcome == "failed" and not each.stall for each in positions):
        return None  # it was at work when the others timed out
    suspects, parts = _suspects(stalled), _places(positions)
    if ended := [each for each in positions if not each.stall and any(x.waits for x in stalled)]:
        parts.append(f"{who(ended)} ended {after_steps(ended)}")
    evidence = "; ".join(parts)
    if len(positions) == 1:
        evidence = evidence.replace("rank 0 is", "the loop is")
    blamed = suspects or [each for each in stalled if not each.waits]
    return DivergenceCause(suspects or ended, evidence, _where(blamed or stalled), _mistake(blamed))


def _suspects(stalled: list[RankPosition]) -> list[RankPosition]:
    outside = [each for each in stalled if not each.waits]
    if 0 < len(outside) < len(stalled):
        return outside
    # Where counts don't tell, the few that stand elsewhere than the rest.
    most = max(by_place(stalled).values(), key=len)
    return [each for each in stalled if each not in most] if len(most) > len(stalled) / 2 else []


def _mistake(blamed: list[RankPosition]) -> Mistake:
    if all(each.waits for each in blamed):
        return "all wait"
    return "stuck in a worker" if _waits_for_a_batch(blamed[0]) else "stuck"


def by_place(positions: list[RankPosition]) -> dict[str, list[RankPosition]]:
    groups: dict[str, list[RankPosition]] = {}
    for each in positions:
        if each.stall:
            groups.setdefault(_place(each), []).append(each)
    return groups


def _places(positions: list[RankPosition]) -> list[str]:
    """Those that don't wait first, and then the smallest groups."""
    ordered = sorted(by_place(positions).items(), key=lambda x: (x[1][0].waits, len(x[1])))
    parts = [
        f"{who(group)} {(('is', 'are'), ('waits', 'wait'))[group[0].waits][len(group) > 1]} {place}"
        for place, group in ordered[:MAX_GROUPS]
    ]
    elsewhere = sum(len(group) for _, group in ordered[MAX_GROUPS:])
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


KIND = Kind(
    name="hang",
    title="A hang",
    checks=[
        Check(
            UnfinishedJob,
            detect,
            when="The job [stands still](ranks.md#hangs), or some of its ranks went silent. It is "
            "listed first",
            saving="None",
        )
    ],
    is_threat=True,
)
