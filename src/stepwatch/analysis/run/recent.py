"""Cuts a live run's processes down to their latest steps, at the same step on every rank."""

from bisect import bisect_right
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stepwatch.analysis.run.loop import has
from stepwatch.store.reader import StoredProcess, Table, ThreadRows, latest_stall
from stepwatch.store.records import ProcessId
from stepwatch.store.rows import END_OF_TIME_NS, RowFlag

_LEAST_STEPS = 30  # are kept however old they are, so that a slow loop has enough to judge
_MOST_STEPS = 20_000  # bounds the work of one refresh in a fast loop
_LEFT_OF_A_LAGGARD = 2  # steps that a rank behind the cut keeps, so that it still has a loop
_OF_WORKERS_NS = 600 * 10**9  # whose samples come only every five minutes, in a long run


class RecentSteps:
    """Drops all but the last `seconds` of steps from a live run's processes, to bound memory."""

    def __init__(self, seconds: float) -> None:
        self._length_ns = seconds * 1e9
        self._dropped: dict[tuple[ProcessId, int], int] = {}  # steps, by process and its start
        self._lead: StoredProcess | None = None
        self._first_step = 0

    def trim(self, process: StoredProcess) -> None:
        """Cut a process down, in place. Give the ranks in order, since the lowest says where."""
        process.excerpts, process.span_calls = [], []
        if process.worker or not process.threads:
            samples = process.samples
            kept = samples["time_ns"] >= samples["time_ns"].max(initial=0) - _OF_WORKERS_NS
            process.packed_samples = bytearray(samples[kept].tobytes())
            return
        thread = max(process.threads.values(), key=_precedence)
        steps, key = _step_rows(thread.rows), (process.info.id, process.info.started_ns)
        dropped = self._dropped.get(key, 0)
        if self._leads(process) and len(steps):
            starts = thread.rows["start_ns"][steps]
            old = int(np.searchsorted(starts, starts[-1] - self._length_ns))
            old = max(0, len(steps) - _MOST_STEPS, min(old, len(steps) - _LEAST_STEPS))
            self._lead, self._first_step = process, dropped + old
        if (count := min(self._first_step - dropped, len(steps) - _LEFT_OF_A_LAGGARD)) > 0:
            self._dropped[key] = dropped + count
            _drop(process, thread, steps[:count])

    def _leads(self, process: StoredProcess) -> bool:
        lead = self._lead
        return not lead or process is lead or process.info.rank <= lead.info.rank


def _precedence(thread: ThreadRows) -> tuple[bool, int]:
    """Sorts the training thread above the others."""
    return bool(has(thread.rows["flags"], RowFlag.TRAINED | RowFlag.MARKED).any()), len(thread.rows)


def _step_rows(rows: Table) -> NDArray[np.intp]:
    kinds = (
        has(rows["flags"], flag)
        for flag in (RowFlag.MARKED, RowFlag.STEP, RowFlag.EVALUATION, RowFlag.REQUEST)
    )
    return np.flatnonzero(next((each for each in kinds if each.any()), []))


def _drop(process: StoredProcess, thread: ThreadRows, steps: NDArray[np.intp]) -> None:
    """Drop all that a process recorded up to the end of these steps."""
    rows, stop = thread.rows, int(steps[-1]) + 1
    since_ns = int(rows["start_ns"][stop])
    stages = [stage.time_ns for stage, _ in process.stages]
    stage_ns = stages[at - 1] if (at := bisect_right(stages, since_ns)) else -END_OF_TIME_NS
    thread.earlier_steps *= bool(rows["start_ns"][0] >= stage_ns)
    thread.earlier_steps += int((rows["start_ns"][steps] >= stage_ns).sum())
    thread.earlier_rows += stop
    thread.packed = bytearray(rows[stop:].tobytes())

    timed, samples = thread.device_rows, process.samples
    thread.device_packed = bytearray(timed[timed["start_ns"] >= since_ns].tobytes())
    slices = thread.device_slices
    thread.slices_packed = bytearray(slices[slices["start_ns"] >= since_ns].tobytes())
    process.packed_samples = bytearray(samples[samples["time_ns"] >= since_ns].tobytes())
    earlier = sum(each.time_ns < since_ns for each in process.resources)
    process.resources = process.resources[max(0, earlier - 1) :]
    process.tokens = [each for each in process.tokens if each.time_ns >= since_ns]


def snapshot(process: StoredProcess) -> StoredProcess:
    """A copy of a process to analyse.

    Columns lock the bytes that they show, and the process's own must go on growing.
    """
    threads = {
        number: replace(
            each,
            packed=each.packed[:],
            device_packed=each.device_packed[:],
            slices_packed=each.slices_packed[:],
        )
        for number, each in process.threads.items()
    }
    samples, stall = process.packed_samples[:], latest_stall(process)
    return replace(process, threads=threads, packed_samples=samples, stall=stall)
