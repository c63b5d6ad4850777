"""Whether a run is still going, and if not, how it ended."""

import time
from dataclasses import replace

from stepwatch.analysis.schema.parts import Status
from stepwatch.store.liveness import INTERRUPTING, SIGNAL_EXIT_BASE, is_alive
from stepwatch.store.reader import StoredProcess, StoredRun
from stepwatch.store.records import Launch, ProcessId

# A live process writes at least every five minutes. On another machine, that is all we can see.
_SILENT_FOR_TOO_LONG_S = 660


def run_status(run: StoredRun, trainers: list[StoredProcess]) -> Status:
    """How a run stands, going by `trainers`. Their helpers come and go as they please."""
    run, trainers = _last_attempt(run, trainers)
    last_sign_at = max(
        [process.modified_at for process in run.processes]
        + [launch.started_at for launch in run.launches]
    )

    def is_running(process: ProcessId) -> bool:
        alive = is_alive(process)
        return time.time() - last_sign_at < _SILENT_FOR_TOO_LONG_S if alive is None else alive

    open_launches = [launch for launch in run.launches if not launch.end]
    unended = [process for process in trainers if not _has_ended(process, run.launches)]
    if run.turned_read_only and not open_launches:
        unended = []
    if any(map(_is_held_by_its_report, run.launches)):
        unended = [each for each in unended if not is_alive(each.info.id)]
    if len(unended) < len(trainers) and not open_launches:
        unended = [each for each in unended if not each.unread_bytes]  # which may have lost its end
    if any(is_running(launch.owner) for launch in open_launches) or any(
        is_running(process.info.id)
        if open_launches or not run.launches
        else is_alive(process.info.id)
        for process in unended
    ):
        return "running"

    ends = [launch.end for launch in run.launches if launch.end]
    outcomes = {process.end.outcome for process in trainers if process.end}
    if any(end.outcome == "interrupted" for end in ends):
        return "interrupted"
    exit_codes = [end.exit_code for end in ends if end.exit_code]
    if any(code < 0 for code in exit_codes):
        return "killed"
    # Only the script's own word counts here: a launcher stops the other ranks when one fails.
    if any(_is_command(process, run.launches) and process.signal for process in trainers):
        return "interrupted"
    if any(process.signal not in INTERRUPTING for process in unended) or (
        open_launches and not outcomes
    ):
        return "killed"
    plain_failure = any(code - SIGNAL_EXIT_BASE not in INTERRUPTING for code in exit_codes)
    if (
        plain_failure
        or "failed" in outcomes
        or any(end.outcome == "failed" and end.exit_code is None for end in ends)
    ):
        return "failed"
    return "interrupted" if exit_codes or unended or "interrupted" in outcomes else "complete"


def latest_call_status(run: StoredRun, stage: StoredRun) -> Status | None:
    """The status of a stage's latest call, such as a second `fit()`.

    None unless a trainer's profiler has recorded each call as a launch of its own.
    """
    names = {each.file_name for each in stage.processes if each.trainer}
    trainers = _latest([each for each in run.processes if each.file_name in names])
    launches = [
        max(own, key=lambda launch: launch.started_at)
        for each in trainers
        if (
            own := [
                x
                for x in run.launches
                if x.owner == each.info.id and x.started_at <= each.info.started_at
            ]
        )
    ]
    is_recorded_so = launches and all(each.job for each in launches)
    return run_status(replace(run, launches=launches), trainers) if is_recorded_so else None


def training_processes(processes: list[StoredProcess]) -> list[StoredProcess]:
    """Each rank's latest process that ran a loop."""
    ran = [
        x
        for x in processes
        if not x.worker and (x.stall or any(len(y.rows) > 1 for y in x.threads.values()))
    ]
    return _latest([each for each in ran if each.info.world_size > 1] or ran)


def _latest(processes: list[StoredProcess]) -> list[StoredProcess]:
    in_order = sorted(processes, key=lambda each: (each.info.attempt, each.info.started_at))
    return list({each.info.rank: each for each in in_order}.values())


def _last_attempt(
    run: StoredRun, trainers: list[StoredProcess]
) -> tuple[StoredRun, list[StoredProcess]]:
    if not any(each.info.attempt for each in trainers):
        return run, trainers
    trainers = _latest(trainers)
    owners, hosts = {x.info.id for x in trainers}, {x.info.id.host for x in trainers}
    in_order = sorted(run.launches, key=lambda each: each.started_at)
    commands = {x.owner.host: x for x in in_order if not x.in_process and x.owner.host in hosts}
    launches = [*commands.values(), *(each for each in in_order if each.owner in owners)]
    return replace(run, launches=launches), trainers


def _is_held_by_its_report(launch: Launch) -> bool:
    """Whether a command was cut short and waits for its report. Its children may wait for it."""
    was_cut_short = launch.end is not None and launch.end.outcome != "complete"
    return launch.is_in_place and was_cut_short and bool(is_alive(launch.owner))


def _has_ended(process: StoredProcess, launches: list[Launch]) -> bool:
    """Whether a process has ended. If its record of that was lost, it ended in good order."""
    ended = [launch for launch in launches if launch.end]
    return bool(
        process.end
        or process.stopped_writing
        or _is_command(process, ended)
        or any(launch.owner == process.info.id for launch in ended)
    )


def _is_command(process: StoredProcess, launches: list[Launch]) -> bool:
    info = process.info
    return any(
        launch.owner.pid == (info.id.pid if launch.is_in_place else info.parent_pid)
        for launch in launches
        if not launch.in_process and launch.owner.host == info.id.host
    )
