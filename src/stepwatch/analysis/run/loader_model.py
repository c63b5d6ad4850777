"""Predicts a step's time for each number of loader workers, and picks the best that fits."""

import math
from typing import NamedTuple

from stepwatch.store.records import LoaderSettings

_MAX_WORKERS, _MAX_PREFETCH = 32, 64  # each holds memory, which the prediction leaves out
_DEFAULT_PREFETCH = 2  # torch's
_PREFETCH_MARGIN = 1.5  # times the usual long wait, since some are longer
_THREAD_GAIN = 0.5  # n threads are taken to be as fast as this power of n
_NEARLY_AS_GOOD = 1.05  # times the best step, within which fewer workers are the better plan
_WORTH_TRYING = 0.05  # of the step. A smaller gain is within the prediction's error
_SPARE_CORE = 0.01  # so that workers that exactly fill their cores are given one more
_LEAST_TRAINING_S = 1e-6  # since it is divided by


class Pipeline(NamedTuple):
    """The making of batches and the training on them, as they are now. Times are for one step."""

    loader: LoaderSettings | None
    batch_s: float
    batch_cpu_s: float
    step_s: float
    waiting_s: float
    passes_per_step: float
    stall_s: float  # the long waits, where a few steps have most of the wait
    handover_s: float  # what sending a batch costs a worker, and receiving it the training thread
    cores: float | None
    torch_threads: int
    on_device: bool

    @property
    def workers(self) -> int:
        return self.loader.workers if self.loader else 0

    @property
    def prefetch_factor(self) -> int | None:
        """None without workers, as torch has it."""
        return self.loader.prefetch_factor if self.loader and self.workers else None

    @property
    def training_s(self) -> float:
        return max(self.step_s - self.waiting_s, _LEAST_TRAINING_S)


class WorkerPlan(NamedTuple):
    """A number of workers, with the torch threads that fit beside them and the step they give."""

    step_s: float
    workers: int
    torch_threads: int


def best_plan(pipeline: Pipeline) -> WorkerPlan | None:
    """The fewest workers that are nearly as good as any. None if more would not help."""
    plans = [_plan(pipeline, count) for count in range(pipeline.workers + 1, _MAX_WORKERS + 1)]
    best_s = min((plan.step_s for plan in plans), default=math.inf)
    if pipeline.step_s - best_s < _WORTH_TRYING * pipeline.step_s:
        return None
    return next(each for each in plans if each.step_s <= _NEARLY_AS_GOOD * best_s)


def needed_prefetch(pipeline: Pipeline) -> int | None:
    """If more is needed, so that enough batches are ready to last through a slow one."""
    step_s = pipeline.training_s + pipeline.handover_s
    more = math.ceil(_PREFETCH_MARGIN * pipeline.stall_s / step_s)
    current = _DEFAULT_PREFETCH if pipeline.prefetch_factor is None else pipeline.prefetch_factor
    needed = min(_MAX_PREFETCH, max(_DEFAULT_PREFETCH, current + more))
    return needed if needed > current else None


def _plan(pipeline: Pipeline, workers: int) -> WorkerPlan:
    cores, train_s = pipeline.cores or 1.0, pipeline.training_s
    threads = 1 if pipeline.on_device else pipeline.torch_threads
    # torch's threads spin while they wait for each other, so none may share its core.
    busy = min(workers * pipeline.batch_cpu_s / pipeline.batch_s, pipeline.batch_cpu_s / train_s)
    fitting = max(1, min(threads, math.floor(cores - min(workers, math.ceil(busy + _SPARE_CORE)))))
    train_s = train_s * (threads / fitting) ** _THREAD_GAIN + pipeline.handover_s * (
        not pipeline.workers
    )
    making_s = pipeline.batch_s + pipeline.handover_s
    cpu_s = pipeline.batch_cpu_s + pipeline.handover_s + train_s * fitting
    # Nothing is fetched ahead across passes, so each begins by waiting for a whole batch.
    refill_s = pipeline.passes_per_step * making_s * (not pipeline.workers)
    step_s = max(train_s, making_s / workers, cpu_s / cores) + refill_s
    return WorkerPlan(step_s, workers, pipeline.torch_threads if pipeline.on_device else fitting)
