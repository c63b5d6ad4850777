"""Writes SIMULATED rank files of a data-parallel job, frame by frame as the recorder does.

Ranks start a step together, and all wait for the last before the transfer. Each has its own noise,
and clocks that are hours apart and run at slightly different speeds.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from stepwatch.store import frames, records, rows
from stepwatch.store.folder import rank_file_name
from stepwatch.store.samples import NODE, SAMPLE_COLUMNS, State

WORK_MS = {rows.DATA: 5.0, rows.FORWARD: 30.0, rows.BACKWARD: 55.0, rows.OPTIMIZER: 5.0}
RANKS_A_HOST = 8
_STEPS_A_WRITE, _WRITES_A_SUMMARY = 7, 8
_FLAGS = rows.RowFlag.STEP | rows.RowFlag.TRAINED | rows.RowFlag.UPDATED | rows.RowFlag.FETCHED

# Changes a rank's work in place: milliseconds by step and phase.
Fault = Callable[[int, np.ndarray], None]
# What a rank reads at a step: the time of the reference work in microseconds, and the share of its
# time so far that it has waited for a core. Without it, the files are those of an early release.
Readings = Callable[[int, int], tuple[float, float | None]]


def write_job(
    folder: Path,
    ranks: int,
    steps: int,
    fault: Fault,
    transfer_ms: float = 4,
    noise: float = 0.02,
    readings: Readings | None = None,
) -> None:
    def work_ms(rank: int) -> np.ndarray:
        draw, ms = np.random.default_rng(rank), np.zeros((steps, len(rows.PHASES)))
        for phase, usual in WORK_MS.items():
            ms[:, phase] = usual * draw.lognormal(0, noise, steps) * draw.normal(1, noise / 8)
        fault(rank, ms)
        return ms

    def arrival_ms(ms: np.ndarray) -> np.ndarray:
        before = ms[:, [rows.DATA, rows.FORWARD, rows.BACKWARD]].sum(axis=1)
        return before + np.append(0, (ms.sum(axis=1) - before)[:-1])

    last_ms = np.zeros(steps)
    for rank in range(ranks):
        last_ms = np.maximum(last_ms, arrival_ms(work_ms(rank)))
    folder.mkdir(exist_ok=True)
    for rank in range(ranks):
        ms = work_ms(rank)
        ms[:, rows.SYNC] = last_ms - arrival_ms(ms) + transfer_ms
        content = frames.FILE_HEADER + b"".join(
            map(frames.encode, _records(rank, ranks, ms, readings))
        )
        (folder / rank_file_name(rank, f"{rank:08x}")).write_bytes(content)


def _records(
    rank: int, ranks: int, ms: np.ndarray, readings: Readings | None
) -> list[records.Record]:
    host = np.random.default_rng([1, rank // RANKS_A_HOST])
    start_ns, skew_s, speed = (
        int(host.uniform(1e12, 1e15)),
        host.normal(0, 3600),
        host.normal(1, 1e-4),
    )
    table = np.zeros(len(ms), rows.ROW_COLUMNS)
    table["phase_ns"], table["samples"], table["batches"], table["flags"] = (
        ms * 1e6 * speed,
        32,
        1,
        _FLAGS,
    )
    step_ns = table["phase_ns"].sum(axis=1, dtype=np.float64)
    table["start_ns"] = start_ns + (step_ns.cumsum() - step_ns).astype(np.int64)

    samples = np.zeros(len(ms), SAMPLE_COLUMNS)
    place = host.uniform(size=len(ms))
    samples["time_ns"], samples["weight_ns"] = table["start_ns"] + place * step_ns, step_ns
    samples["phase"] = (ms.cumsum(axis=1) < (place * ms.sum(axis=1))[:, None]).sum(axis=1)
    samples["stack"], samples["state"] = 2, State.RUNNING
    functions = [
        records.Function("train", "train", "/job/train.py", 1, "", 0),
        records.Function("_call_impl", "_call_impl", "/torch/nn/modules/module.py", 1, "torch", 2),
    ]

    process = records.ProcessId(f"node-{rank // RANKS_A_HOST}", 1, 1000 + rank, 0.0)
    written: list[records.Record] = [
        records.Process(process, 1, rank, 1.8e9 + skew_s, start_ns, "c", {"torch": "2"}, ranks),
        records.Stacks(functions, NODE.pack(0, 0, 10, 0) + NODE.pack(1, 1, 20, 0), []),
    ]
    for number, first in enumerate(range(0, len(ms), _STEPS_A_WRITE)):
        part = slice(first, first + _STEPS_A_WRITE)
        written += [
            records.Rows(0, first, table[part].tobytes()),
            records.SampleRows(samples[part].tobytes()),
        ]
        now_ns = int(table["start_ns"][first])
        usage = now_ns, first / 10, 0, 10**9, 0, 0
        if readings:
            reference_us, queued = readings(rank, first)
            queued_s = None if queued is None else queued * (now_ns - start_ns) / 1e9
            reference_ns = round(reference_us * 1e3)
            written.append(
                records.ResourceReading(*usage, thread_queued_s=queued_s, reference_ns=reference_ns)
            )
        elif number % _WRITES_A_SUMMARY == 0:
            written.append(records.ResourceReading(*usage))
    return [*written, records.End(int(table["start_ns"][-1] + step_ns[-1]), "complete")]
