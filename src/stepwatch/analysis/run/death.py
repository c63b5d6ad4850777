"""Which process of a failed run failed first, and how."""

import math
import signal
from typing import Literal, NamedTuple

import numpy as np

from stepwatch.analysis.run.loop import has
from stepwatch.analysis.run.memory.series import steps_at
from stepwatch.analysis.run.status import training_processes
from stepwatch.analysis.schema.parts import Failure, Status, Where
from stepwatch.store import memory_records
from stepwatch.store.liveness import SIGNAL_EXIT_BASE
from stepwatch.store.memory_records import Exhaustion, MemoryLevel, OomKills
from stepwatch.store.reader import StoredProcess, StoredRun
from stepwatch.store.records import LaunchEnd
from stepwatch.store.rows import RowFlag

_SIGKILL = 9
_NEARLY_FULL = 0.15  # of a limit that was left, under which a kill is put down to it


class Death(NamedTuple):
    """A failure, with what is known of memory if that is what ran out."""

    failure: Failure
    process: StoredProcess | None
    exhaustion: Exhaustion | None = None
    # By the kernel's count; or by a SIGKILL that came when memory was nearly full.
    kill: Literal["counted", "likely"] | None = None


def first_death(run: StoredRun, status: Status) -> Death | None:
    """A rank that fails takes the others down, and they may well get to say so first."""
    if status not in ("failed", "killed"):
        return None
    processes = _last_attempt([each for each in run.processes if not each.worker])
    ends = [x.end for x in run.launches if x.end and x.end.outcome == "failed"]
    end = min(ends, key=lambda each: each.at, default=None)
    kills = next((each.oom_kills for each in ends if each.oom_kills), None) or OomKills()
    raised = sorted(
        ((x, x.failure) for x in processes if x.failure and not _went_on(x)), key=_precedence
    )
    if raised and not raised[0][1].is_from_others:
        return _of_an_exception(*raised[0])
    silent = [x for x in processes if not (x.end or x.failure or x.signal or x.stopped_writing)]
    # A launcher says which signal its child died of.
    told = " ".join(each.message for _, each in raised)
    number = _signal_of(end) or next((x for x in signal.Signals if x.name in told), 0)
    if silent and (status == "killed" or number):
        return _of_a_signal(min(silent, key=_nearness_to_its_limit), number, kills)
    if raised:
        return _of_an_exception(*raised[0])
    if number or status == "killed":
        return _of_a_signal(None, number, kills)
    code = end.exit_code if end else None
    message = f"The command exited with status {code}." if code else "The run ended in an error."
    return Death(Failure("SystemExit", message, None, None, None, None), None)


def _last_attempt(processes: list[StoredProcess]) -> list[StoredProcess]:
    """And of a process that recorded several times, as a trainer's profiler does, the latest."""
    attempt = max((each.info.attempt for each in processes), default=0)
    in_order = sorted(processes, key=lambda each: each.info.started_at)
    return list({x.info.id: x for x in in_order if x.info.attempt == attempt}.values())


def _went_on(process: StoredProcess) -> bool:
    """As after a `sys.exit()` that was caught."""
    failed_ns = process.failure.time_ns if process.failure else 0
    return any(x.time_ns > failed_ns and not x.is_in_step for x in process.memory_levels)


def _precedence(each: tuple[StoredProcess, memory_records.FatalError]) -> tuple[bool, bool, float]:
    process, failure = each
    is_launcher = failure.type.startswith(("ChildFailed", "Process"))
    at = process.info.started_at + (failure.time_ns - process.info.started_ns) / 1e9
    return failure.is_from_others, is_launcher, at


def _nearness_to_its_limit(process: StoredProcess) -> tuple[bool, float]:
    """The kernel kills the largest. A launcher that has died with its ranks comes last."""
    largest = max((each.memory_bytes for each in process.resources[-1:]), default=0)
    return not training_processes([process]), -largest


def _signal_of(end: LaunchEnd | None) -> int:
    """A shell passes one on as an exit status."""
    code = end.exit_code or 0 if end else 0
    number = -code if code < 0 else code - SIGNAL_EXIT_BASE
    return number if number in set(signal.Signals) else 0


def _of_an_exception(process: StoredProcess, raised: memory_records.FatalError) -> Death:
    place, exhaustion = raised.place, raised.exhaustion
    failure = Failure(
        type=raised.type,
        message=raised.message,
        rank=process.info.rank,
        step=_step_of(process, raised.step, raised.time_ns),
        phase="forward"
        if raised.phase == "other" and _had_a_batch(process)
        else raised.phase or None,
        where=Where(place.function, place.file, place.line) if place else None,
    )
    if not (exhaustion and exhaustion.shortage == "killed worker"):
        return Death(failure, process, exhaustion)
    kill = _kind_of_kill(process, exhaustion.oom_kills)
    return Death(failure, process, exhaustion if kill else None, kill)


def _had_a_batch(process: StoredProcess) -> bool:
    """Whether it died between a fetch and its backward pass. The exception then ends the loop."""
    latest = [each.rows["flags"][-1:] for each in process.threads.values()]
    return any(
        (flags & (RowFlag.FETCHED | RowFlag.TRAINED) == RowFlag.FETCHED).any() for flags in latest
    )


def _step_of(process: StoredProcess, counted: int | None, time_ns: int) -> int | None:
    """While a run goes on, only steps that train are counted."""
    rows = [each.rows for each in process.threads.values()]
    if counted or any(has(each["flags"], RowFlag.TRAINED).any() for each in rows):
        return counted
    batches = steps_at(process, np.array([time_ns], np.float64))
    return counted if batches is None else max(0, math.ceil(batches[0]) - 1)


def _of_a_signal(process: StoredProcess | None, number: int, kills: OomKills) -> Death:
    levels = process.memory_levels if process else []
    level = max(levels, key=lambda each: each.time_ns, default=MemoryLevel(0, 0, 0))
    kill = _kind_of_kill(process, kills) if number in (0, _SIGKILL) else None
    if kill == "counted":
        number, message = _SIGKILL, "The kernel's OOM killer ended the process."
    elif number:
        message = f"The process was ended by a signal: {signal.strsignal(number)}."
    else:
        message = "The process ended with no last record, as after a SIGKILL or a crash."
    if number == _SIGKILL and not kill and 0 in (kills.in_cgroup, kills.on_machine):
        message += " It was not the kernel's OOM killer."
    has_begun = process and (level.step or training_processes([process]))
    failure = Failure(
        type=signal.Signals(number).name if number else "Killed",
        message=message,
        rank=process.info.rank if process else None,
        step=_step_of(process, level.step, level.time_ns) if process and has_begun else None,
        phase="validation" if level.is_evaluating and level.step else None,
        where=None,
    )
    seen = [x.limit for x in (process.resources if process else ()) if x.limit]
    limit = next((each for each in reversed(seen) if each.kind == "cgroup"), kills.limit)
    exhaustion = Exhaustion("host", None, limit or next(reversed(seen), None), level)
    return Death(failure, process, exhaustion if kill else None, kill)


def _kind_of_kill(
    process: StoredProcess | None, kills: OomKills
) -> Literal["counted", "likely"] | None:
    """Schedulers and daemons kill for want of memory too, which the kernel does not count."""
    limits = [x.limit for x in (process.resources[-3:] if process else ()) if x.limit]
    # An rlimit makes an allocation fail, and kills nothing.
    limits = [each for each in limits if each.kind in ("cgroup", "machine")]
    # The machine's count is anyone's, unless the command has left the launcher's cgroup.
    has_left = any(x.kind == "cgroup" and x.size_bytes != _size_of(kills) for x in limits)
    if kills.in_cgroup or (kills.on_machine and has_left):
        return "counted"
    is_full = any(each.free_bytes < _NEARLY_FULL * each.size_bytes for each in limits)
    return "likely" if is_full or (kills.on_machine and kills.in_cgroup is None) else None


def _size_of(kills: OomKills) -> int | None:
    return kills.limit.size_bytes if kills.limit else None
