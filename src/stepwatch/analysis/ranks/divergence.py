"""Ranks whose collectives can never meet, and why they parted."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from stepwatch.analysis.naming import named, named_ranks
from stepwatch.analysis.ranks.collectives import BUFFERS, collective_called, collective_in
from stepwatch.analysis.ranks.position import RankPosition
from stepwatch.analysis.schema.parts import Where
from stepwatch.analysis.stacks import Frame
from stepwatch.store.records import CollectiveCall
from stepwatch.system.units import counted

_MAX_GROUPS = 3

# What made a job stand still. The kind `hang` has the advice for each.
Mistake = Literal[
    "silent",
    "failed",
    "skipped a batch",
    "left early",
    "ran alone",
    "other calls",
    "other calls, or left early",
    "all wait",
    "stuck in a worker",
    "stuck",
]


class DivergenceCause(NamedTuple):
    suspects: list[RankPosition]
    evidence: str
    where: Where | None
    mistake: Mistake


class Divergence(NamedTuple):
    """The first collective at which ranks differ."""

    number: int
    calls: dict[RankPosition, CollectiveCall | None]  # None for one of torch's own
    gone: list[RankPosition]  # before they made it


def find_divergence(standings: list[RankPosition]) -> DivergenceCause | None:
    """None where a rank is only behind the others, and may yet catch up."""
    parting = _parting(standings)
    if not parting:
        # Without counts, a rank that has finished must be seen to keep another waiting.
        is_counted = all(each.progress.collectives is not None for each in standings)
        is_awaited = any(each.is_in_collective for each in standings)
        return _left_early(standings) if is_awaited and not is_counted else None
    return (
        _skipped_backward(standings)
        or _left_early(standings)
        or _ran_the_model_alone(standings, parting)
        or _other_calls(standings, parting)
    )


def who(group: list[RankPosition]) -> str:
    ranks = sorted(each.info.rank for each in group)
    return counted(len(ranks), "rank") if len(ranks) > 3 else named_ranks(ranks)


def after_steps(group: list[RankPosition]) -> str:
    return f"after {counted(min(each.steps for each in group), 'step')}"


def called_from(call: CollectiveCall) -> str:
    return f", in {named(call.function, call.line)}" if call.function else ""


def _parting(standings: list[RankPosition]) -> Divergence | None:
    counts = {x: x.progress.collectives for x in standings if x.progress.collectives is not None}
    last = {each: count for each, count in counts.items() if each.is_gone}
    for number in sorted({*last.values(), *(at for each in counts for at in each.calls)}):
        past = [each for each, count in counts.items() if count > number]
        known = [x for x in past if x.has_calls_from(number)]
        kinds = {tuple(call.name for call in each.calls.get(number, ())) for each in known}
        gone = [each for each, count in last.items() if count <= number]
        if len(kinds) > 1 or (gone and past):
            calls = {x: next(iter(x.calls.get(number, ())), None) for x in known or past}
            return Divergence(number, calls, gone)
    return None


def _split(
    standings: list[RankPosition], test: Callable[[RankPosition], object]
) -> tuple[list[RankPosition], list[RankPosition]]:
    return [x for x in standings if test(x)], [x for x in standings if not test(x)]


def _skipped_backward(standings: list[RankPosition]) -> DivergenceCause | None:
    least = min(each.skipped for each in standings)
    # One that only got further than the others has had more of all kinds of batches.
    trained = {each: each.steps_begun - each.without_backward for each in standings}
    most = max(trained[each] for each in standings if each.skipped == least)
    skipping, others = _split(standings, lambda x: x.skipped > least and trained[x] <= most)
    if not skipping:
        return None
    batches = counted(max(each.skipped for each in skipping) - least, "more batch", "es")
    return DivergenceCause(
        skipping,
        f"{who(skipping)} skipped the backward pass of {batches} than {who(others)}, so the "
        "gradients' all-reduces no longer pair up",
        None,
        "skipped a batch",
    )


def _left_early(standings: list[RankPosition]) -> DivergenceCause | None:
    furthest = max(standings, key=lambda each: each.steps_begun)

    def has_left(each: RankPosition) -> bool:
        is_at_barrier = collective_in(each.stack.frames) == "barrier" and not each.has_loader
        has_run_out = each.progress.passes > furthest.progress.passes
        is_out = each.is_gone or has_run_out or is_at_barrier
        return is_out and each.steps_begun < furthest.steps_begun

    left, others = _split(standings, has_left)
    if not left:
        return None
    return DivergenceCause(
        left,
        f"{who(left)} left the loop {after_steps(left)} while {who(others)} went on, as happens "
        "with uneven numbers of batches",
        None,
        "left early",
    )


def _ran_the_model_alone(
    standings: list[RankPosition], parting: Divergence
) -> DivergenceCause | None:
    calls = [
        (each, call)
        for each, call in parting.calls.items()
        if call
        and collective_called(call.name) == BUFFERS
        and (each.is_evaluating or _is_new(call, parting))
    ]
    if not calls:
        return None
    (first, call), alone = calls[0], [each for each, _ in calls]
    others = [each for each in standings if each not in alone]
    return DivergenceCause(
        alone,
        f"{who(alone)} {'validated' if first.is_evaluating else 'ran the model'} through the DDP "
        f"wrapper without {who(others)}{called_from(call)}, and nobody answers the broadcast of "
        "buffers that this makes",
        _where(call),
        "ran alone",
    )


def _other_calls(standings: list[RankPosition], parting: Divergence) -> DivergenceCause:
    sides: dict[str, list[RankPosition]] = {}
    for each, call in parting.calls.items():
        own = "made one of torch's own, such as the gradients' all-reduce"
        did = f"called {collective_called(call.name)}{called_from(call)}" if call else own
        sides.setdefault(did, []).append(each)
    if parting.gone:
        sides["had finished"] = parting.gone
    ordered = sorted(sides.items(), key=lambda item: len(item[1]))
    fewest = [group for _, group in ordered if len(group) == len(ordered[0][1])]
    if len(fewest) > 1:
        fewest = [x for x in fewest if _is_new(parting.calls.get(x[0]), parting)]
    suspects = fewest[0] if len(fewest) == 1 else []
    ordered.sort(key=lambda item: item[1] is not suspects)
    deeds = "; ".join(f"{who(group)} {did}" for did, group in ordered[:_MAX_GROUPS])
    may_be_uneven = any(each.steps_begun > x.steps_begun for x in suspects for each in standings)
    return DivergenceCause(
        suspects,
        f"ranks made different collectives after {parting.number:,} that matched: {deeds}",
        _where(parting.calls.get(suspects[0])) if suspects else None,
        "other calls, or left early" if may_be_uneven else "other calls",
    )


def _is_new(call: CollectiveCall | None, parting: Divergence) -> bool:
    """Whether no rank that parted otherwise has lately called from that line."""
    if not call:
        return False
    alike = [x for x, own in parting.calls.items() if own and own.name == call.name]
    others = [x for x in (*parting.calls, *parting.gone) if x not in alike]
    return all(_where(seen) != _where(call) for each in others for seen in each.progress.calls)


def _where(call: CollectiveCall | None) -> Where | None:
    return Frame(call.function, call.line, "").where if call and call.function else None
