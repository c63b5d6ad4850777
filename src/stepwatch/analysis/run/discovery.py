"""From a run's processes to its loops: one for each training, or one with no steps at the least."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stepwatch.analysis.run.loop import Loop, find_loop
from stepwatch.analysis.run.rank_loops import ProcessLoop, RankLoops, group_by_rank
from stepwatch.analysis.run.roles.rebooking import with_roles
from stepwatch.analysis.run.samples import thread_samples
from stepwatch.analysis.run.trainings import split_by_training
from stepwatch.store.reader import StoredProcess
from stepwatch.store.rows import END_OF_TIME_NS, OTHER, PHASES


def find_ranks(processes: list[StoredProcess]) -> RankLoops:
    found = [each for process in processes for each in _loops_of(process)]
    return group_by_rank(found or [each for x in processes for each in _without_steps(x)])


def _loops_of(process: StoredProcess) -> Iterator[ProcessLoop]:
    ended = process.end is not None and process.end.outcome == "complete"
    own_work = [(each.since_ns, each.until_ns) for each in process.censuses]
    own_work += [(each.level.time_ns, each.until_ns) for each in process.holder_searches]
    for number, thread in process.threads.items():
        earlier_steps = thread.earlier_steps
        for part in split_by_training(process, number):
            if loop := find_loop(part.rows, ended_normally=ended, suspensions=process.suspensions):
                loop = replace(
                    loop,
                    earlier_steps=earlier_steps,
                    models=part.models,
                    updates_ns=part.updates_ns,
                    census_ns=tuple(x for x in own_work if loop.start_ns <= x[0] <= loop.end_ns),
                )
                # A live run's earlier rows are gone, and with them the start of its loop.
                since_ns = loop.start_ns if earlier_steps else part.since_ns
                yield ProcessLoop(process, thread, with_roles(process, number, loop, since_ns))
            earlier_steps = 0


def _without_steps(process: StoredProcess) -> Iterator[ProcessLoop]:
    """All that a script did after its imports."""
    if process.worker or not process.threads:
        return
    number, thread = min(process.threads.items())
    samples = thread_samples([process], number, -END_OF_TIME_NS, END_OF_TIME_NS)
    importing = samples.where(lambda x: any("importlib" in y.function.file for y in x.frames))
    start_ns = int(np.append(thread.rows["start_ns"], samples.time_ns).min(initial=END_OF_TIME_NS))
    lead = np.cumsum(np.where(importing, 1, -1))
    if len(samples) and lead.max() > 0:
        start_ns = int(samples.time_ns[lead.argmax()]) + 1
    end_ns = process.end.time_ns if process.end else int(samples.time_ns.max(initial=start_ns))
    if end_ns > start_ns:
        yield ProcessLoop(process, thread, _stepless(start_ns, end_ns))


def _stepless(start_ns: int, end_ns: int) -> Loop:
    none = np.zeros(0, np.int64)
    return Loop(
        start_ns=start_ns,
        end_ns=end_ns,
        phase_s=np.eye(len(PHASES))[OTHER] * (end_ns - start_ns) / 1e9,
        step_s=np.zeros(0),
        step_start_ns=none,
        step_phase_ns=np.zeros((0, len(PHASES)), np.float32),
        step_flags=none.astype(np.uint32),
        step_samples=none,
        step_compiled=none.astype(bool),
    )
