"""Reads a run folder, finished or not, into columns."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwatch.store import frames, memory_records, model_records, records
from stepwatch.store.folder import (
    STOPPED_SUFFIX,
    WINDOWS_FOLDER,
    check_version,
    holds_run,
    launch_files,
    rank_files,
    read_launch,
    runs_in,
)
from stepwatch.store.frozen import read_frozen
from stepwatch.store.rows import (
    DEVICE_ROW_COLUMNS,
    DEVICE_SLICE_COLUMNS,
    PHASES,
    PHASES_IN_FORMAT_1,
    ROW,
    ROW_COLUMNS,
)
from stepwatch.store.samples import SAMPLE_COLUMNS
from stepwatch.system.errors import InputError

Table = NDArray[np.void]

_MAX_NS = 2**61  # no clock gives a later time, and sums of earlier ones fit in 64 bits
_MAX_ROW_NS = 1e16  # over a hundred days in one phase of one row
_SLACK_NS = 1e9  # by which rounding may make a duration negative
# The field of a `StoredProcess` that collects the records of each of these kinds.
_LISTS = {
    records.ResourceReading: "resources",
    records.Stacks: "stacks",
    records.LoaderPass: "loader_passes",
    records.OptimizerSettings: "optimizers",
    records.Saver: "savers",
    records.Compile: "compiles",
    records.WindowRecord: "windows",
    records.Tokens: "tokens",
    records.Parallelism: "schemes",
    records.Excerpt: "excerpts",
    records.SpanCalls: "span_calls",
    records.Suspension: "suspensions",
    records.BatchContents: "first_batches",
    records.EnvironmentSteps: "environment_steps",
    records.ActingCalls: "acting_calls",
    records.Generated: "generated",
    records.ModelCalls: "model_calls",
    records.DataFlow: "flows",
    records.Model: "models",
    records.ModelUpdates: "model_updates",
    model_records.Census: "censuses",
    model_records.Switches: "switches",
    model_records.Padding: "padding",
    model_records.GraphBreak: "graph_breaks",
    model_records.PiledHooks: "piled_hooks",
    model_records.UnusedGraph: "unused_graphs",
    model_records.Denormals: "denormals",
    memory_records.MemoryLevel: "memory_levels",
    memory_records.HolderSearch: "holder_searches",
    memory_records.DatasetObjects: "dataset_objects",
    memory_records.MemoryUse: "memory_uses",
}
# The field that keeps only the latest record of each of these kinds.
_LATEST = {
    records.Process: "info",
    records.WorkerTotals: "worker",
    records.Progress: "progress",
    records.End: "end",
    model_records.WeightsChanged: "weights_changed",
    memory_records.FatalError: "failure",
}


def _as_table(packed: bytearray, columns: list[Any]) -> Table:
    row = np.dtype(columns)
    return np.frombuffer(packed, row, len(packed) // row.itemsize)


@dataclass
class ThreadRows:
    """One thread's packed rows: its steps, and its slices on a device."""

    packed: bytearray = field(default_factory=bytearray)
    device_packed: bytearray = field(default_factory=bytearray)
    slices_packed: bytearray = field(default_factory=bytearray)
    # Where only the latest rows are kept:
    earlier_rows: int = 0
    earlier_steps: int = 0  # of the stage that the first row is in

    def put(self, first: int, packed: bytes) -> None:
        at = (first - self.earlier_rows) * ROW.size
        self.packed[max(0, at) :] = packed[max(0, -at) :]

    @property
    def rows(self) -> Table:
        return _as_table(self.packed, ROW_COLUMNS)

    @property
    def device_rows(self) -> Table:
        return _as_table(self.device_packed, DEVICE_ROW_COLUMNS)

    @property
    def device_slices(self) -> Table:
        return _as_table(self.slices_packed, DEVICE_SLICE_COLUMNS)


@dataclass
class StoredProcess:
    """All that one process wrote to its rank file."""

    info: records.Process
    file_name: str
    modified_at: float
    threads: dict[int, ThreadRows] = field(default_factory=dict)
    spans: dict[str, records.SpanTotals] = field(default_factory=dict)
    resources: list[records.ResourceReading] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    signal: int | None = None
    end: records.End | None = None
    unread_bytes: int = 0
    stacks: list[records.Stacks] = field(default_factory=list)
    packed_samples: bytearray = field(default_factory=bytearray)
    loader_passes: list[records.LoaderPass] = field(default_factory=list)
    first_batches: list[records.BatchContents] = field(default_factory=list)
    worker: records.WorkerTotals | None = None
    optimizers: list[records.OptimizerSettings] = field(default_factory=list)
    compiles: list[records.Compile] = field(default_factory=list)
    savers: list[records.Saver] = field(default_factory=list)
    function_profiles: list[records.FunctionProfile] = field(default_factory=list)
    windows: list[records.WindowRecord] = field(default_factory=list)
    tokens: list[records.Tokens] = field(default_factory=list)
    # Each with the spans that closed in it. `spans` has those from before the first.
    stages: list[tuple[records.Stage, dict[str, records.SpanTotals]]] = field(default_factory=list)
    schemes: list[records.Parallelism] = field(default_factory=list)
    excerpts: list[records.Excerpt] = field(default_factory=list)
    span_calls: list[records.SpanCalls] = field(default_factory=list)
    suspensions: list[records.Suspension] = field(default_factory=list)
    environment_steps: list[records.EnvironmentSteps] = field(default_factory=list)
    acting_calls: list[records.ActingCalls] = field(default_factory=list)
    generated: list[records.Generated] = field(default_factory=list)
    model_calls: list[records.ModelCalls] = field(default_factory=list)
    flows: list[records.DataFlow] = field(default_factory=list)
    models: list[records.Model] = field(default_factory=list)
    model_updates: list[records.ModelUpdates] = field(default_factory=list)
    censuses: list[model_records.Census] = field(default_factory=list)
    switches: list[model_records.Switches] = field(default_factory=list)
    padding: list[model_records.Padding] = field(default_factory=list)
    graph_breaks: list[model_records.GraphBreak] = field(default_factory=list)
    piled_hooks: list[model_records.PiledHooks] = field(default_factory=list)
    unused_graphs: list[model_records.UnusedGraph] = field(default_factory=list)
    denormals: list[model_records.Denormals] = field(default_factory=list)
    weights_changed: model_records.WeightsChanged | None = None
    memory_levels: list[memory_records.MemoryLevel] = field(default_factory=list)
    holder_searches: list[memory_records.HolderSearch] = field(default_factory=list)
    dataset_objects: list[memory_records.DatasetObjects] = field(default_factory=list)
    memory_uses: list[memory_records.MemoryUse] = field(default_factory=list)
    failure: memory_records.FatalError | None = None
    format: int = records.FORMAT_VERSION
    stall: records.Stall | None = None  # in which it was when it last wrote
    progress: records.Progress | None = None
    folder: Path = Path()
    trainer: str = ""  # set once it is cut down to one stage

    @property
    def samples(self) -> Table:
        return _as_table(self.packed_samples, SAMPLE_COLUMNS)

    @property
    def stopped_writing(self) -> bool:
        return self.file_name.endswith(STOPPED_SUFFIX)

    def window_path(self, record: records.WindowRecord) -> Path:
        """Where a window's trace is, whatever folder a damaged record may name."""
        return self.folder / WINDOWS_FOLDER / os.path.basename(record.file_name)


@dataclass(frozen=True)
class StoredRun:
    """A run folder's launches and processes."""

    folder: Path
    launches: list[records.Launch]
    processes: list[StoredProcess]
    unreadable_files: list[str]

    @property
    def turned_read_only(self) -> bool:
        """Whether the folder stopped taking writes, so that no process could write its end."""
        return any(each.end and each.end.is_kept_elsewhere for each in self.launches)

    @property
    def has_stopped_early(self) -> bool:
        return self.turned_read_only or any(each.stopped_writing for each in self.processes)


def check_run(path: str | os.PathLike[str]) -> Path:
    """The folder of a run. Raises InputError, with the fix, if the path is anything else."""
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


def read_run(*paths: str | os.PathLike[str]) -> StoredRun:
    """All of a run. Several folders are those of one job's nodes."""
    run, files = read_launches(paths)
    return with_processes(run, *read_processes(files))


def read_launches(paths: Iterable[str | os.PathLike[str]]) -> tuple[StoredRun, list[Path]]:
    """The run with no processes yet, and their files. One that is in two folders counts once."""
    folders = list(dict.fromkeys(map(check_run, paths)))
    launches = {file: read_launch(file) for folder in folders for file in launch_files(folder)}
    distinct = {(x.owner, x.started_at): x for x in launches.values() if x}
    unreadable = [file.name for file, launch in launches.items() if not launch]
    files = {file.name: file for folder in folders for file in rank_files(folder)}
    return StoredRun(folders[0], list(distinct.values()), [], unreadable), list(files.values())


def with_processes(
    run: StoredRun, processes: list[StoredProcess], unreadable: list[str]
) -> StoredRun:
    if not run.launches and not processes:
        raise InputError(f"{run.folder} holds a run, but none of its files can be read")
    return replace(run, processes=processes, unreadable_files=run.unreadable_files + unreadable)


def read_processes(files: list[Path]) -> tuple[list[StoredProcess], list[str]]:
    """The processes in these rank files, and the names of the files that can't be read."""
    read = {file.name: read_on(file, None, 0)[0] for file in files}
    processes = sorted(filter(None, read.values()), key=lambda each: each.info.started_at)
    for each in processes:
        each.stall = latest_stall(each)
    return processes, [name for name, process in read.items() if not process]


def latest_stall(process: StoredProcess) -> records.Stall | None:
    info, end = process.info, process.end
    if info.world_size > 1 and (not end or end.outcome == "interrupted"):
        return read_frozen(process.folder, info.rank, info.id.pid) or process.stall
    return process.stall


def read_on(
    path: Path, process: StoredProcess | None, offset: int
) -> tuple[StoredProcess | None, int]:
    """Add the whole frames from `offset` on. Return the process, and where they ended."""
    try:
        with path.open("rb") as file:
            modified_at = os.fstat(file.fileno()).st_mtime
            file.seek(offset)
            content = memoryview(file.read())
    except OSError:
        return process, offset
    end, unread_bytes, version = offset + len(content), 0, records.FORMAT_VERSION
    if not offset:
        header_size = len(frames.FILE_HEADER)
        if bytes(content[: len(frames.MAGIC)]) != frames.MAGIC:
            return None, 0
        version = int.from_bytes(content[len(frames.MAGIC) : header_size], "little")
        check_version(path, version)
        content = content[header_size:]
    try:
        for record in frames.decode(content):
            if process:
                _add(process, record)
            elif isinstance(record, records.Process):
                process = StoredProcess(record, path.name, modified_at, folder=path.parent)
                process.format = version
    except frames.TornFrameError as torn:
        unread_bytes = torn.unread_bytes
    if not process:
        return None, 0
    process.file_name, process.modified_at = path.name, modified_at
    process.unread_bytes = unread_bytes + _drop_impossible(process)
    return process, end - unread_bytes


def _drop_impossible(process: StoredProcess) -> int:
    """Drop the rows from the first whose times no clock gives. Return their size in bytes."""
    tables = [(process.packed_samples, process.samples)]
    for thread in process.threads.values():
        tables += [(thread.packed, thread.rows), (thread.device_packed, thread.device_rows)]
        tables.append((thread.slices_packed, thread.device_slices))
    cuts = [(packed, _first_impossible(table) * table.itemsize) for packed, table in tables]
    del tables  # whose columns lock the bytes
    dropped = sum(len(packed) - at for packed, at in cuts)
    for packed, at in cuts:
        if at < len(packed):
            del packed[at:]
    return dropped


def _first_impossible(table: Table) -> int:
    first = len(table)
    for name in table.dtype.names or () if first else ():
        column = table[name]
        low, high = (-_MAX_NS, _MAX_NS) if column.dtype == np.int64 else (-_SLACK_NS, _MAX_ROW_NS)
        if (
            column.dtype in (np.int64, np.float32)
            and not low <= column.min() <= column.max() <= high
        ):
            is_possible = ((column >= low) & (column <= high)).reshape(len(table), -1).all(axis=1)
            first = min(first, int(is_possible.argmin()))
    return first


def _add(process: StoredProcess, record: records.Record) -> None:
    if isinstance(record, records.Rows):
        packed = _widened(record.packed) if process.format == 1 else record.packed
        _thread(process, record.thread).put(record.first, packed)
        process.end = None  # it has gone on, after an exec that failed

    elif isinstance(record, records.DeviceRows):
        _thread(process, record.thread).device_packed += record.packed
    elif isinstance(record, records.DeviceSlices):
        _thread(process, record.thread).slices_packed += record.packed
    elif isinstance(record, records.Spans):
        records.add_spans(process.stages[-1][1] if process.stages else process.spans, record.totals)
    elif isinstance(record, records.Stage):
        process.stages.append((record, {}))
    elif isinstance(record, records.Stall):
        process.stall = record if record.idle_ns else None

    elif isinstance(record, records.Note):
        process.notes.append(record.text)
    elif isinstance(record, records.Signal):
        process.signal = record.number

    elif isinstance(record, records.SampleRows):
        process.packed_samples += record.packed
    elif type(record) in _LATEST:
        setattr(process, _LATEST[type(record)], record)
    elif isinstance(record, records.FunctionProfile):
        if os.path.exists(process.folder / record.file_name):  # the disk may have been full
            process.function_profiles.append(record)
    else:
        getattr(process, _LISTS[type(record)]).append(record)


def _widened(packed: bytes) -> bytes:
    """Rows of format 1, with no time in the phases that it lacks."""
    added = len(PHASES) - PHASES_IN_FORMAT_1
    width = ROW.size // 4 - added  # in words, of which the start takes two
    words = np.frombuffer(packed, np.uint32, len(packed) // 4 // width * width).reshape(-1, width)
    return np.insert(words, [2 + PHASES_IN_FORMAT_1] * added, 0, axis=1).tobytes()


def _thread(process: StoredProcess, number: int) -> ThreadRows:
    if number not in process.threads:
        process.threads[number] = ThreadRows()
    return process.threads[number]
