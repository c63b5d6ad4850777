"""Predicts a step's time for each number of loader workers, and advises the best that fits."""

import math
from typing import NamedTuple

from stepwatch.analysis.run.trainer_options import TrainerOptions
from stepwatch.store.records import LoaderSettings
from stepwatch.system.units import counted

_MAX_WORKERS, _MAX_PREFETCH = 32, 64
_THREAD_GAIN = 0.5  # n threads are taken to be as fast as this power of n
_NEARLY_AS_GOOD = 1.05
_WORTH_TRYING = 0.05  # of the step


class Pipeline(NamedTuple):
    """Times are for one step."""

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
    options: TrainerOptions = TrainerOptions()

    @property
    def workers(self) -> int:
        return self.loader.workers if self.loader else 0


class _Plan(NamedTuple):
    step_s: float
    workers: int
    torch_threads: int


def advise(pipeline: Pipeline, function: str | None, part: str) -> tuple[str, float | None]:
    """The advice, and what it would take off each step. `part` is where the time goes."""
    if part == "hand-over":
        gain_s = pipeline.waiting_s - pipeline.batch_s
        return "Set num_workers=0, or use larger batches made of fewer tensors.", gain_s
    if part == "sampler":
        return "Workers don't run the sampler. Draw a whole epoch's indices at once.", None
    if part == "loader":
        return "Index the tensors a batch at a time, as in x[indices], with no DataLoader.", None

    plans = [_plan(pipeline, count) for count in range(pipeline.workers + 1, _MAX_WORKERS + 1)]
    best_s = min((plan.step_s for plan in plans), default=math.inf)
    if pipeline.step_s - best_s < _WORTH_TRYING * pipeline.step_s:
        return _without_more_workers(pipeline, function), None
    plan = next(each for each in plans if each.step_s <= _NEARLY_AS_GOOD * best_s)
    return _with_more_workers(pipeline, plan), pipeline.step_s - plan.step_s


def _plan(pipeline: Pipeline, workers: int) -> _Plan:
    cores = pipeline.cores or 1.0
    train_s = max(pipeline.step_s - pipeline.waiting_s, 1e-6)
    threads = 1 if pipeline.on_device else pipeline.torch_threads
    # torch's threads spin while they wait for each other, so none may share its core.
    busy = min(workers * pipeline.batch_cpu_s / pipeline.batch_s, pipeline.batch_cpu_s / train_s)
    fitting = max(1, min(threads, math.floor(cores - min(workers, math.ceil(busy + 0.01)))))
    train_s = train_s * (threads / fitting) ** _THREAD_GAIN + pipeline.handover_s * (
        not pipeline.workers
    )
    making_s = pipeline.batch_s + pipeline.handover_s
    cpu_s = pipeline.batch_cpu_s + pipeline.handover_s + train_s * fitting
    # Nothing is fetched ahead across passes, so each begins by waiting for a whole batch.
    refill_s = pipeline.passes_per_step * making_s * (not pipeline.workers)
    step_s = max(train_s, making_s / workers, cpu_s / cores) + refill_s
    return _Plan(step_s, workers, pipeline.torch_threads if pipeline.on_device else fitting)


def _with_more_workers(pipeline: Pipeline, plan: _Plan) -> str:
    loader, options = pipeline.loader, [f"num_workers={plan.workers}"]
    if pipeline.passes_per_step and not (loader and loader.is_persistent):
        options.append("persistent_workers=True")
    if pipeline.on_device and not (loader and loader.pin_memory):
        options.append("pin_memory=True")
    if prefetch := _prefetch(pipeline):
        options.append(f"prefetch_factor={prefetch}")
    if loader:
        options[0] += f" (it has {loader.workers})"
        names = pipeline.options
        text = f"Give {names.loader} {', '.join(names.loader_prefix + x for x in options)}"
    else:
        text = f"Make the batches in a Dataset, and load it with DataLoader({', '.join(options)})"
    if plan.torch_threads < pipeline.torch_threads:
        text += f", and call torch.set_num_threads({plan.torch_threads}), as {_cores(pipeline)}"
    if loader and loader.is_iterable and plan.workers > 1:
        text += ". Split the stream by get_worker_info(), or each worker will repeat it"
    return text + "."


def _without_more_workers(pipeline: Pipeline, function: str | None) -> str:
    what = function if function and not function.startswith("<") else "the work on each batch"
    limit = f"More workers won't help, as {_cores(pipeline)}"
    if pipeline.waiting_s > pipeline.batch_s / max(1, pipeline.workers) or pipeline.batch_s < 0.002:
        limit = "Workers would cost as much as they hide"
    if pipeline.workers and (prefetch := _prefetch(pipeline)):
        return f"Set prefetch_factor={prefetch} to ride out slow batches, or speed up {what}."
    return f"{limit}. Speed up {what}: do it once and cache it, or for a whole batch at a time."


def _prefetch(pipeline: Pipeline) -> int | None:
    """If more is needed, so that enough batches are ready to last through a slow one."""
    train_s = max(pipeline.step_s - pipeline.waiting_s, 1e-6) + pipeline.handover_s
    current = pipeline.loader.prefetch_factor if pipeline.loader and pipeline.workers else 2
    needed = max(2, math.ceil(1.5 * pipeline.stall_s / train_s) + current * bool(pipeline.stall_s))
    return min(needed, _MAX_PREFETCH) if current < min(needed, _MAX_PREFETCH) else None


def _cores(pipeline: Pipeline) -> str:
    return f"this process has {counted(round(pipeline.cores or 1, 1), 'core')}"
