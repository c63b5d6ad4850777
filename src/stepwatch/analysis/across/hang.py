"""A job that stands still, and ranks that went silent."""

import re
from dataclasses import dataclass

from msgspec.structs import replace

from stepwatch._units import counted, duration
from stepwatch.analysis.across.collectives import collective_in
from stepwatch.analysis.diagnosis import THREATS
from stepwatch.analysis.loop import has
from stepwatch.analysis.naming import named, named_ranks
from stepwatch.analysis.report import Finding, Status, Where
from stepwatch.analysis.run_report import RunReport, Stalled, Thread
from stepwatch.analysis.stacks import Frame, Stack
from stepwatch.store.liveness import is_alive
from stepwatch.store.reader import StoredProcess
from stepwatch.store.records import Process, Stall
from stepwatch.store.rows import CHECKPOINT, COMPILE, DATA, OTHER, SYNC, Flag

_TAKES_LONG = re.compile(r"(?i)(?!.*(train|fit|main))(.*_)?(save|checkpoint|ckpt|eval|valid)")
_EXCUSED_S = 3600
_MAX_GROUPS = 4


@dataclass(frozen=True)
class Standing:
    """Where one process was when it last wrote."""

    info: Process
    steps: int
    stall: Stall | None
    has_ended: bool
    was_signalled: bool
    active_s: float  # for how long it gave signs of life after its last step
    has_schemes: bool

    @classmethod
    def of(cls, process: StoredProcess) -> "Standing":
        steps, stepped_ns, seen_ns = 0, 0, process.resources[-1].time_ns if process.resources else 0
        for thread in (each for each in process.threads.values() if len(each.rows)):
            rows = thread.rows
            is_step = has(rows["flags"], Flag.STEP | Flag.MARKED)
            steps = max(steps, thread.earlier_steps + int(is_step.sum()))
            stepped_ns = max(stepped_ns, int(rows["start_ns"][is_step].max(initial=0)))
            seen_ns = max(seen_ns, int(rows["start_ns"][-1]) + int(rows["phase_ns"][-1].sum()))
        has_ended = bool(process.end or process.stopped_writing or process.unread_bytes)
        active_s, stall = (seen_ns - stepped_ns) / 1e9, process.stall
        if stall and stall.phase != SYNC and process.end and process.end.outcome != "interrupted":
            stall = None  # it got to its end by itself. A collective only timed out
        return cls(
            process.info,
            steps,
            stall,
            has_ended,
            bool(process.signal),
            active_s,
            bool(process.schemes),
        )

    @property
    def stack(self) -> Stack:
        frames = self.stall.threads[0].frames if self.stall and self.stall.threads else []
        return Stack(tuple(Frame(function, line, "") for function, line in frames))

    @property
    def waits(self) -> bool:
        return bool(self.stall and self.stall.phase == SYNC)

    @property
    def idle_s(self) -> float:
        return self.stall.idle_ns / 1e9 if self.stall else 0.0

    @property
    def is_excused(self) -> bool:
        """A validation, a checkpoint or a compilation may take long."""
        stall, own = self.stall, self.stack.own
        if not stall or self.waits or self.idle_s >= _EXCUSED_S:
            return False
        is_named_so = stall.phase == OTHER and any(_TAKES_LONG.match(x.function.name) for x in own)
        is_expected = stall.phase in (CHECKPOINT, COMPILE) or stall.is_evaluating or is_named_so
        return is_expected and stall.phase != DATA


def find_hang(standings: list[Standing], status: Status) -> Finding | None:
    """`standings` has each rank's latest process."""
    stalled = [each for each in standings if each.stall]
    waiting = [each for each in stalled if each.waits]
    idle_s = min((each.idle_s for each in waiting), default=0.0)
    is_over = status != "running"

    def is_silent(each: Standing) -> bool:
        if each.stall or each.has_ended or each.was_signalled:
            return False
        return is_over or is_alive(each.info.id) is False or each.active_s < idle_s / 3

    silent = list(filter(is_silent, standings))
    if status == "complete" or len(silent) == len(standings):
        return None
    if not silent and not _stands_still(standings):
        return None

    ordered = sorted(_by_place(stalled).items(), key=lambda item: (item[1][0].waits, len(item[1])))
    suspects = silent or _suspects([group for _, group in ordered], standings)
    parts = (
        [f"{_who(silent)} went silent after {counted(min(x.steps for x in silent), 'step')}"]
        if silent
        else []
    )
    for place, group in ordered[:_MAX_GROUPS]:
        verb = ("waits", "wait") if group[0].waits else ("is", "are")
        parts.append(f"{_who(group)} {verb[len(group) > 1]} {place}")
    if len(ordered) > _MAX_GROUPS:
        parts.append(f"{sum(len(x) for _, x in ordered[_MAX_GROUPS:]):,} more are elsewhere")
    if left := [x for x in standings if x.has_ended and not x.stall and waiting and not is_over]:
        parts.append(f"{_who(left)} ended after {counted(min(x.steps for x in left), 'step')}")
        suspects = suspects or left
    evidence = "; ".join(parts).replace(
        "rank 0 is", "the loop is" if len(standings) == 1 else "rank 0 is"
    )
    evidence = f"{evidence[0].upper()}{evidence[1:]}."
    if stalled:
        evidence += f" Nothing has moved for over {duration(max(x.idle_s for x in stalled))}."
    is_named = len(suspects) == 1 < len(standings) and not any(x.has_schemes for x in standings)
    if is_named:
        evidence += f" Rank {suspects[0].info.rank} is on {suspects[0].info.id.host}."
    rank = suspects[0].info.rank if is_named else None
    return Finding(
        "hang", rank, _where(suspects or stalled), None, None, evidence, _advice(silent, suspects)
    )


def with_hang(report: RunReport, standings: list[Standing]) -> RunReport:
    hang = find_hang(standings, report.status)
    is_held_up = report.status != "complete" and any(each.waits for each in standings)
    if not (hang or is_held_up):
        return report
    if any(each.stall for each in standings):
        # The standstill is in some ranks' last step and not in others', and dwarfs the rest.
        note = "Phases may include the standstill, so no other cause is judged."
        threats = [each for each in report.findings if each.kind in THREATS]
        report = replace(report, findings=threats, rank_spread=None, notes=[note, *report.notes])
    stalled = [
        Stalled(
            sorted(each.info.rank for each in group),
            [
                Thread(
                    thread.name,
                    [Frame(function, line, "").where for function, line in thread.frames],
                )
                for thread in (group[0].stall.threads if group[0].stall else ())
            ],
        )
        for group in _by_place(standings).values()
    ]
    if not hang:
        places = [f"{_who(group)} {place}" for place, group in _by_place(standings).items()]
        verdict = f"Ranks wait for work that may well take long: {'; '.join(places[:_MAX_GROUPS])}."
        return replace(report, verdict=verdict, stalled=stalled)
    verdict = "The job stands still." if report.status == "running" else "The job did not finish."
    return replace(report, verdict=verdict, findings=[hang, *report.findings], stalled=stalled)


def _by_place(standings: list[Standing]) -> dict[str, list[Standing]]:
    groups: dict[str, list[Standing]] = {}
    for each in standings:
        if each.stall:
            groups.setdefault(_place(each), []).append(each)
    return groups


def _stands_still(standings: list[Standing]) -> bool:
    """No rank is at work, and none is in something that may well take this long."""
    stalled = [each for each in standings if each.stall]
    if not stalled or any(not (x.stall or x.has_ended) for x in standings):
        return False
    if any(each.is_excused for each in stalled):
        return False
    return any(x.waits or (x.stall and x.stack.own and not x.stall.has_moved) for x in stalled)


def _suspects(groups: list[list[Standing]], standings: list[Standing]) -> list[Standing]:
    outside = [each for group in groups for each in group if not each.waits]
    if any(each.waits for each in standings) and outside:
        return outside
    # On a device, ranks wait in whichever call needs its result.
    most = max(groups, key=len)
    has_majority = len(most) > sum(map(len, groups)) / 2
    return [each for group in groups if group is not most and has_majority for each in group]


def _place(each: Standing) -> str:
    stack = each.stack.under_trainer
    frame = stack.innermost
    own = f"in {named(frame.function, frame.line)}" if frame else "in a thread that has ended"
    if each.waits:
        return f"in {collective_in(stack.frames) or 'a collective'}" + f", {own}" * bool(stack.own)
    if each.stall and each.stall.phase == DATA and not stack.in_fetch:
        return f"waiting for a batch, {own}"
    return own + ", which holds the GIL" * bool(each.stall and each.stall.phase is None)


def _who(group: list[Standing]) -> str:
    ranks = sorted(each.info.rank for each in group)
    return counted(len(ranks), "rank") if len(ranks) > 3 else named_ranks(ranks)


def _where(group: list[Standing]) -> Where | None:
    own = group[0].stack.under_trainer.own if group else ()
    return own[-1].where if own else None


def _advice(silent: list[Standing], suspects: list[Standing]) -> str:
    if silent:
        return "Look on its host for a SIGKILL, as from lack of memory, a crash, or a SIGSTOP."
    if suspects and all(each.waits or not each.stall for each in suspects):
        return "Check that every rank makes the same collective calls, and has as many batches."
    return "See what that call waits for, and give it a timeout. --json has each thread's stack."
