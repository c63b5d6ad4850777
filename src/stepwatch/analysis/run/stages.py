"""Cuts a run into its trainers' stages, each of which is then analysed as a run of its own."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np
from msgspec import structs

from stepwatch.analysis.run.loop import has
from stepwatch.store import records
from stepwatch.store.reader import StoredProcess, StoredRun, ThreadRows
from stepwatch.store.rows import END_OF_TIME_NS, RowFlag
from stepwatch.store.samples import NO_THREAD

_Timed = TypeVar("_Timed", records.ResourceReading, records.Tokens)

_MINOR_STAGES = (records.SANITY_CHECK, "tune")  # which are the main stage only for want of another


def split_by_stage(run: StoredRun) -> dict[str, StoredRun]:
    """A run for each stage, the main one first.

    That has all that ran outside any stage, and its name is empty if no trainer ran.
    """
    if not any(process.stages for process in run.processes):
        return {"": run}
    parts: dict[str, list[StoredProcess]] = {}
    for process in run.processes:
        for name, part in _parts(process, run.processes):
            parts.setdefault(name, []).append(part)
    main = max(parts, key=lambda x: (x not in _MINOR_STAGES, _trains(parts[x]), bool(x)))
    outside = parts.pop("", []) if main else []
    own = sorted([*outside, *parts.pop(main)], key=lambda each: each.info.started_at)
    by_file = {each.file_name: each.info for each in run.processes}
    own = [_from_its_start(each, own, by_file[each.file_name]) for each in own]
    return {main: replace(run, processes=own)} | {
        name: _alone(run, processes) for name, processes in parts.items()
    }


def _trains(parts: list[StoredProcess]) -> bool:
    threads = [rows for part in parts for rows in part.threads.values()]
    return any(has(each.rows["flags"], RowFlag.TRAINED).any() for each in threads)


def _from_its_start(
    part: StoredProcess, among: list[StoredProcess], info: records.Process
) -> StoredProcess:
    """A stage's part of a process, starting with the process if nothing trained before it."""
    earlier = [
        x
        for x in among
        if x.file_name == part.file_name and x.info.started_ns < part.info.started_ns
    ]
    return part if _trains(earlier) else replace(part, info=info)


def _alone(run: StoredRun, processes: list[StoredProcess]) -> StoredRun:
    started_at = min(each.info.started_at for each in processes)
    launches = [structs.replace(each, started_at=started_at) for each in run.launches]
    return replace(run, launches=launches, processes=processes)


def _parts(
    process: StoredProcess, others: list[StoredProcess]
) -> Iterator[tuple[str, StoredProcess]]:
    if not process.stages:
        yield _stage_of_helper(process, others), process
        return
    stages = [(records.Stage(-END_OF_TIME_NS), process.spans), *process.stages]
    names = {stage.name for stage, _ in stages} - {"", records.SANITY_CHECK} or {""}
    for index, (stage, spans) in enumerate(stages):
        is_last = index + 1 == len(stages)
        until_ns = END_OF_TIME_NS if is_last else stages[index + 1][0].time_ns
        part = replace(_between(process, stage.time_ns, until_ns), spans=spans, stages=[])
        part.trainer = stage.trainer
        if not stage.name and not _trains([part]):  # or its loop would be taken for a stage's
            part.threads = {}
        if not is_last:
            part.end = process.end or records.End(until_ns, "complete")
        if index:
            part.function_profiles = []
        # What a process does before and after its only stage is that stage's, unless it trains.
        yield stage.name or ("" if len(names) > 1 or _trains([part]) else min(names)), part


def _stage_of_helper(helper: StoredProcess, others: list[StoredProcess]) -> str:
    """The stage in which a process with no trainer, such as a loader worker, was started.

    A sanity check's workers may go on to serve the fit.
    """
    info, name = helper.info, ""
    on_host = (x for x in others if x.info.id.host == info.id.host) if helper.worker else ()
    begun = [stage for x in on_host for stage, _ in x.stages if stage.time_ns <= info.started_ns]
    if begun:
        name = max(begun, key=lambda stage: stage.time_ns).name
    return "" if name == records.SANITY_CHECK else name


def _between(process: StoredProcess, since_ns: int, until_ns: int) -> StoredProcess:
    def own(items: list[_Timed]) -> list[_Timed]:
        return [each for each in items if since_ns <= each.time_ns <= until_ns]

    def own_rows(thread: ThreadRows) -> ThreadRows:
        starts = thread.rows["start_ns"]
        kept = thread.rows[(starts >= since_ns) & (starts < until_ns)]
        is_first = len(kept) and kept["start_ns"][0] == starts[0]
        earlier = thread.earlier_steps if is_first else 0
        return replace(thread, packed=bytearray(kept.tobytes()), earlier_steps=earlier)

    info, samples = process.info, process.samples
    later_ns = max(0, since_ns - info.started_ns)
    times = samples["time_ns"] - (samples["thread"] == NO_THREAD).astype(np.int64)
    return replace(
        process,
        info=structs.replace(
            info, started_ns=info.started_ns + later_ns, started_at=info.started_at + later_ns / 1e9
        ),
        threads={number: own_rows(thread) for number, thread in process.threads.items()},
        packed_samples=bytearray(samples[(times >= since_ns) & (times < until_ns)].tobytes()),
        resources=own(process.resources),
        tokens=own(process.tokens),
        compiles=[each for each in process.compiles if since_ns <= each.start_ns < until_ns],
        windows=list(_windows_between(process.windows, since_ns, until_ns)),
    )


def _windows_between(
    windows: list[records.WindowRecord], since_ns: int, until_ns: int
) -> Iterator[records.WindowRecord]:
    """The windows that began in a stage, and the closed ones, which may have slowed any stage."""
    for each in windows:
        if each.state == "closed" or since_ns <= (each.since_ns or END_OF_TIME_NS - 1) < until_ns:
            yield each
