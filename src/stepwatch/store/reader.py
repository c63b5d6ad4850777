"""Reads a run folder, finished or not, into columns."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stepwatch._errors import InputError
from stepwatch.store import frames, records
from stepwatch.store.folder import (
    STOPPED_SUFFIX,
    check_version,
    holds_run,
    launch_files,
    rank_files,
    read_launch,
    runs_in,
)
from stepwatch.store.rows import DEVICE_ROW, DEVICE_ROW_COLUMNS, ROW, ROW_COLUMNS
from stepwatch.store.samples import SAMPLE, SAMPLE_COLUMNS

Table = NDArray[np.void]

_LISTS = {
    records.Stacks: "stacks",
    records.LoaderPass: "loader_passes",
    records.OptimizerSettings: "optimizers",
    records.Saver: "savers",
    records.Compile: "compiles",
    records.FunctionProfile: "function_profiles",
    records.Window: "windows",
    records.Tokens: "tokens",
}


@dataclass
class ThreadRows:
    packed: bytearray = field(default_factory=bytearray)
    device_packed: bytearray = field(default_factory=bytearray)
    device_steps_seen: int = 0

    @property
    def rows(self) -> Table:
        return np.frombuffer(self.packed, np.dtype(ROW_COLUMNS), len(self.packed) // ROW.size)

    @property
    def device_rows(self) -> Table:
        count = len(self.device_packed) // DEVICE_ROW.size
        return np.frombuffer(self.device_packed, np.dtype(DEVICE_ROW_COLUMNS), count)


@dataclass
class StoredProcess:
    info: records.Process
    file_name: str
    modified_at: float
    threads: dict[int, ThreadRows] = field(default_factory=dict)
    spans: dict[str, records.SpanTotals] = field(default_factory=dict)
    resources: list[records.Resources] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    signal: int | None = None
    end: records.End | None = None
    unread_bytes: int = 0
    stacks: list[records.Stacks] = field(default_factory=list)
    packed_samples: bytearray = field(default_factory=bytearray)
    loader_passes: list[records.LoaderPass] = field(default_factory=list)
    worker: records.WorkerTotals | None = None
    optimizers: list[records.OptimizerSettings] = field(default_factory=list)
    compiles: list[records.Compile] = field(default_factory=list)
    savers: list[records.Saver] = field(default_factory=list)
    function_profiles: list[records.FunctionProfile] = field(default_factory=list)
    windows: list[records.Window] = field(default_factory=list)
    tokens: list[records.Tokens] = field(default_factory=list)
    # Each with the spans that closed in it. `spans` has those from before the first.
    stages: list[tuple[records.Stage, dict[str, records.SpanTotals]]] = field(default_factory=list)
    trainer: str = ""  # set once it is cut down to one stage

    @property
    def samples(self) -> Table:
        count = len(self.packed_samples) // SAMPLE.size
        return np.frombuffer(self.packed_samples, np.dtype(SAMPLE_COLUMNS), count)

    @property
    def stopped_writing(self) -> bool:
        return self.file_name.endswith(STOPPED_SUFFIX)


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    launches: list[records.Launch]
    processes: list[StoredProcess]
    unreadable_files: list[str]


def check_run(path: str | os.PathLike[str]) -> Path:
    folder = Path(os.path.expanduser(path))
    try:
        if holds_run(folder):
            return folder
        inner = runs_in(folder)
    except FileNotFoundError:
        raise InputError(f"{folder} does not exist. Give the folder of a run") from None
    except NotADirectoryError:
        fix = "Give the folder of a run, or open a trace with load_trace()"
        raise InputError(f"{folder} is a file, not a run. {fix}") from None
    except OSError as error:
        raise InputError(f"can't read {folder}: {error.strerror}") from None
    if inner:
        newest = max(inner, key=lambda child: child.stat().st_mtime)
        raise InputError(f"{folder} is not a run, but it holds runs. Give one, such as {newest}")
    raise InputError(f"{folder} is not a stepwatch run. Record one with `stepwatch run train.py`")


def read_run(path: str | os.PathLike[str]) -> StoredRun:
    folder = check_run(path)
    launches = {file.name: read_launch(file) for file in launch_files(folder)}
    processes = {file.name: _read_process(file) for file in rank_files(folder)}
    run = StoredRun(
        folder,
        launches=[launch for launch in launches.values() if launch],
        processes=sorted(filter(None, processes.values()), key=lambda p: p.info.started_at),
        unreadable_files=[name for name, read in (launches | processes).items() if not read],
    )
    if not run.launches and not run.processes:
        raise InputError(f"{folder} holds a run, but none of its files can be read")
    return run


def _read_process(path: Path) -> StoredProcess | None:
    try:
        modified_at = path.stat().st_mtime
        content = memoryview(path.read_bytes())
    except OSError:
        return None
    header_size = len(frames.FILE_HEADER)
    if bytes(content[: len(frames.MAGIC)]) != frames.MAGIC:
        return None
    check_version(path, int.from_bytes(content[len(frames.MAGIC) : header_size], "little"))
    process = None
    try:
        for record in frames.decode(content[header_size:]):
            if process:
                _add(process, record)
            elif isinstance(record, records.Process):
                process = StoredProcess(record, path.name, modified_at)
    except frames.TornFrameError as torn:
        if process:
            process.unread_bytes = torn.unread_bytes
    return process


def _add(process: StoredProcess, record: records.Record) -> None:
    if isinstance(record, records.Rows):
        _thread(process, record.thread).packed[record.first * ROW.size :] = record.packed
    elif isinstance(record, records.Resources):
        process.resources.append(record)
    elif isinstance(record, records.DeviceRows):
        thread = _thread(process, record.thread)
        thread.device_packed += record.packed
        thread.device_steps_seen = record.steps_seen
    elif isinstance(record, records.Spans):
        records.add_spans(process.stages[-1][1] if process.stages else process.spans, record.totals)
    elif isinstance(record, records.Stage):
        process.stages.append((record, {}))
    elif isinstance(record, records.Note):
        process.notes.append(record.text)
    elif isinstance(record, records.Signal):
        process.signal = record.number
    elif isinstance(record, records.End):
        process.end = record
    elif isinstance(record, records.Samples):
        process.packed_samples += record.packed
    elif isinstance(record, records.WorkerTotals):
        process.worker = record
    elif isinstance(record, records.Process):
        process.info = record
    else:
        getattr(process, _LISTS[type(record)]).append(record)


def _thread(process: StoredProcess, number: int) -> ThreadRows:
    if number not in process.threads:
        process.threads[number] = ThreadRows()
    return process.threads[number]
