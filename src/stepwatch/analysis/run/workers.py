"""A loop's loaders and their workers: what they run, and what a batch costs them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepwatch.analysis.run.loop import CLOCK_SLACK_NS, Loop, Mask
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.stacks import Stack
from stepwatch.store.reader import StoredProcess
from stepwatch.store.records import LoaderPass, WorkerTotals
from stepwatch.store.samples import SAMPLE_COLUMNS

_MAX_WORKERS_READ = 64  # whose samples are read. A long run starts thousands, all alike


@dataclass(frozen=True)
class Workers:
    """The workers of the loader that the loop trains on, as far as they were recorded."""

    processes: list[StoredProcess]

    @cached_property
    def totals(self) -> list[WorkerTotals]:
        return [each.worker for each in self.processes if each.worker]

    @property
    def batch_s(self) -> float | None:
        batches = sum(each.batches for each in self.totals)
        return sum(each.busy_ns for each in self.totals) / batches / 1e9 if batches else None

    @property
    def batch_cpu_s(self) -> float | None:
        batches = sum(each.batches for each in self.totals)
        return sum(each.cpu_ns for each in self.totals) / batches / 1e9 if batches else None

    @property
    def sending_s(self) -> float | None:
        """A worker's CPU time between two batches. Runs from early releases lack it."""
        known = [x for x in self.totals if x.between_cpu_ns is not None and x.batches > 1]
        gaps = sum(each.batches - 1 for each in known)
        return sum(each.between_cpu_ns or 0 for each in known) / gaps / 1e9 if gaps else None

    @cached_property
    def samples(self) -> Samples:
        parts = [Samples.of(each.samples, each.stacks) for each in self._read]
        return _joined(parts or [Samples.of(np.empty(0, SAMPLE_COLUMNS), [])])

    @cached_property
    def fetching(self) -> Mask:
        return self.samples.where(lambda stack: stack.in_fetch)

    @cached_property
    def starting(self) -> Mask:
        """In the user's code before the first batch, as in `worker_init_fn`."""
        return self.samples.where(lambda x: _is_worker_loop(x) and x.own) & ~self.fetching

    @property
    def starting_s(self) -> float:
        """For one worker."""
        sampled = sum(not x.worker or x.worker.is_start_sampled for x in self._read)
        return self.samples.seconds(self.starting) / max(1, sampled)

    @property
    def _read(self) -> list[StoredProcess]:
        return self.processes[:: len(self.processes) // _MAX_WORKERS_READ + 1]


def _is_worker_loop(stack: Stack) -> bool:
    return bool(stack.frames) and stack.frames[0].is_torch("_utils/worker.py")


def _joined(parts: list[Samples]) -> Samples:
    offsets = np.cumsum([0, *(len(part.stacks) for part in parts)])
    return Samples(
        stacks=[stack for part in parts for stack in part.stacks],
        stack=np.concatenate([part.stack + at for part, at in zip(parts, offsets, strict=False)]),
        weight_s=np.concatenate([part.weight_s for part in parts]),
        state=np.concatenate([part.state for part in parts]),
        phase=np.concatenate([part.phase for part in parts]),
        step=np.concatenate([part.step for part in parts]),
        time_ns=np.concatenate([part.time_ns for part in parts]),
        span=np.zeros(sum(map(len, parts)), np.uint16),
        span_names=[""],
    )


def training_passes(process: StoredProcess, loop: Loop) -> list[LoaderPass]:
    passes = process.loader_passes
    times = np.array([each.time_ns for each in passes], np.int64) + CLOCK_SLACK_NS
    keep = loop.holds(times) & ~loop.is_validating(times)
    in_loop = [each for each, is_kept in zip(passes, keep, strict=True) if is_kept]
    # An iterator can be made during set-up, and serve the whole run.
    return in_loop or [each for each in passes if each.time_ns < loop.start_ns][-1:]
