"""Costs that a run pays once, told apart from their repeats: compiling, and starting workers."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.loop import Floats
from stepwatch.analysis.subject import Subject
from stepwatch.store.records import Compile

# A function compiles again when it first sees another shape, and once more for evaluation.
_SETTLING_RECOMPILES = 2
_CLOCK_SLACK_NS = 1000


class WorkerStart(NamedTuple):
    step: int  # the first of its pass
    waited_s: float  # in that step's fetch, beyond the making of a batch
    stopping_s: float  # in the step before, for the previous workers to end


def worker_starts(subject: Subject, data_s: Floats) -> list[WorkerStart]:
    loop, starts = subject.loop, []
    typical_s = float(np.median(data_s))
    batch_s = max(typical_s, subject.workers.batch_s or 0.0)
    for each in subject.passes:
        if each.new_worker_pids:
            time_ns = each.time_ns + _CLOCK_SLACK_NS
            step = max(0, int(np.searchsorted(loop.step_start_ns, time_ns, side="right")) - 1)
            stopping_s = max(0.0, data_s[step - 1] - batch_s) if step else 0.0
            starts.append(WorkerStart(step, max(0.0, data_s[step] - batch_s), stopping_s))
    return list({start.step: start for start in starts}.values())


def recompiles(subject: Subject) -> list[Compile]:
    """Those of functions that compile again and again, with their later stages."""
    loop, seen = subject.loop, set()
    again: list[Compile] = []
    is_repeat: dict[str, bool] = {}
    for each in subject.process.compiles:
        if each.is_tracing:  # ids start again after `torch.compiler.reset()`
            is_first = each.compile_id.endswith("/0") and each.compile_id not in seen
            is_repeat[each.compile_id] = bool(each.compile_id) and not is_first
            seen.add(each.compile_id)
        if is_repeat.get(each.compile_id) and loop.start_ns <= each.start_ns <= loop.end_ns:
            again.append(each)
    counts = Counter(_frame_of(each) for each in again if each.is_tracing)
    return [each for each in again if counts[_frame_of(each)] > _SETTLING_RECOMPILES]


def first_compiles_s(subject: Subject) -> float:
    loop, repeated = subject.loop, {id(each) for each in recompiles(subject)}
    return sum(
        (each.end_ns - each.start_ns) / 1e9
        for each in subject.process.compiles
        if id(each) not in repeated and each.end_ns >= loop.start_ns
    )


def _frame_of(compiled: Compile) -> str:
    return compiled.compile_id.rpartition("/")[0]
