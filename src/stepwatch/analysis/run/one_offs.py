"""Costs that a run pays once, told apart from their repeats: compiling, and starting workers."""

from collections import Counter

import numpy as np

from stepwatch.analysis.run.loop import CLOCK_SLACK_NS, Floats
from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.store.records import Compile

# A function compiles again when it first sees another shape, and once more for evaluation.
_SETTLING_RECOMPILES = 2


def worker_starts(data: LoopData, data_s: Floats) -> list[dict[int, float]]:
    """For each start of workers, the time that it added to each step's fetch.

    That is in the step before, which stops the previous workers, and in each worker's first batch.
    """
    usual_s = max(float(np.median(data_s)), data.workers.batch_s or 0.0)
    starts: list[dict[int, float]] = []
    done = 0
    for each in data.passes:
        if each.new_worker_pids:
            time_ns = each.time_ns + CLOCK_SLACK_NS
            first = int(np.searchsorted(data.loop.step_start_ns, time_ns, side="right")) - 1
            end = min(len(data_s), max(0, first) + len(each.new_worker_pids))
            steps = range(max(done, first - 1), end)
            starts.append({step: max(0.0, float(data_s[step]) - usual_s) for step in steps})
            done = max(done, end)
    return starts


def recompiles(data: LoopData) -> list[Compile]:
    """The compilations of functions that compile again and again, with their later stages."""
    loop, seen = data.loop, set()
    again: list[Compile] = []
    is_repeat: dict[str, bool] = {}
    for each in data.process.compiles:
        if each.is_tracing:  # ids start again after `torch.compiler.reset()`
            is_first = each.compile_id.endswith("/0") and each.compile_id not in seen
            is_repeat[each.compile_id] = bool(each.compile_id) and not is_first
            seen.add(each.compile_id)
        if is_repeat.get(each.compile_id) and loop.start_ns <= each.start_ns <= loop.end_ns:
            again.append(each)
    counts = Counter(_frame_of(each) for each in again if each.is_tracing)
    return [each for each in again if counts[_frame_of(each)] > _SETTLING_RECOMPILES]


def first_compiles_s(data: LoopData, again: list[Compile]) -> float:
    loop, repeated = data.loop, {id(each) for each in again}
    return sum(
        (each.end_ns - each.start_ns) / 1e9
        for each in data.process.compiles
        if id(each) not in repeated and each.end_ns >= loop.start_ns
    )


def _frame_of(compiled: Compile) -> str:
    return compiled.compile_id.rpartition("/")[0]
