"""Puts a process's rising memory together with the searches for what holds it."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from stepwatch.analysis.run.memory.series import (
    SETTLED,
    between_steps,
    from_readings,
    in_the_last_step,
    series_of,
    steps_at,
)
from stepwatch.analysis.run.memory.trend import Rise, Series, rise_in
from stepwatch.store.memory_records import DatasetObjects, HolderRecord, HolderSearch
from stepwatch.store.reader import StoredProcess

LEAST_BYTES = 75e6  # the allocator alone can add 50 MB before it settles
# With no holder to show for it, since caches of kernels and of malloc's reach a few hundred.
LEAST_UNHELD_BYTES = 300e6
_LEAST_PINNED_BYTES = _LEAST_GARBAGE_BYTES = 200e6
_LEAST_SLACK_BYTES = 1e9  # in malloc's heap alone, which most often settles
_BYTES_A_GRAPH = 10e6  # each that is compiled is kept
_HELD = 0.25  # of the growth between two searches. malloc often takes as much again as is held
_MOSTLY = 0.5
_WORTH_NAMING = 0.15  # of the largest holder's gain
_LEAST_COPIED_BYTES = 40e6  # by each worker
_WITH_THE_END_NS = 3e9  # within which a worker's last level lies, if it lived to the end

Memory = Literal["host", "device", "workers"]


class Leak(NamedTuple):
    """Memory that grows, or that is held for nothing."""

    process: StoredProcess  # that trains
    memory: Memory
    rise: Rise | None  # None for garbage that is collected now and then
    holders: list[HolderRecord]  # the largest first
    search: HolderSearch | None  # that found them
    is_slack: bool = False  # it is malloc that keeps most of it

    @property
    def size_bytes(self) -> float:
        garbage = (each.size_bytes for each in self.holders if each.growth == "cycle")
        return max([self.rise.grown_bytes if self.rise else 0, *garbage])

    @property
    def room_to_grow(self) -> float | None:
        """If its holders are all bounded. 0 stands for a bound that is not known."""
        bounds = [each.capacity_bytes for each in self.holders]
        if not (self.rise and bounds) or None in bounds:
            return None
        return max(1.0, sum(filter(None, bounds)) - self.rise.grown_bytes) * all(bounds)


class Copying(NamedTuple):
    """Forked workers that copy the pages of their dataset's Python objects."""

    process: StoredProcess
    dataset: DatasetObjects
    copied_bytes: int  # by all
    workers: int


def leaks_in(process: StoredProcess, workers: list[StoredProcess]) -> Iterator[Leak]:
    """Between steps; or all along in a loop that does not train."""
    if not process.memory_levels:
        yield from _in_an_early_release(process)
        return
    levels = between_steps(process)
    is_stepless = all(each.step == 0 for each in process.memory_levels)
    for memory in ("device", "host"):
        series: Series | None = series_of(
            [x for x in levels if x.step >= SETTLED], memory == "device"
        )
        if is_stepless:
            series = _while_looping(
                series_of(in_the_last_step(process), memory == "device"), process
            )
        leak = series and _leak(process, process, memory, series, not is_stepless)
        # A first step, or a set-up, that takes long is no loop.
        if leak and not (is_stepless and leak.rise and leak.rise.bytes_per_step is None):
            yield leak
    found = (_in_a_worker(process, each, levels[-1].time_ns) for each in workers if levels)
    yield from sorted(filter(None, found), key=lambda each: -each.size_bytes)[:1]


def in_its_last_step(process: StoredProcess, memory: Memory) -> Leak | None:
    """What piled up in the step that the process died in, such as a validation."""
    series = series_of(in_the_last_step(process), memory == "device")
    return _leak(process, process, memory, series, False)


def copying_in(process: StoredProcess) -> Copying | None:
    dataset = max(process.dataset_objects, key=lambda each: each.size_bytes, default=None)
    reading = max(process.resources, key=lambda each: each.worker_copied_bytes, default=None)
    if not (dataset and reading and reading.workers):
        return None
    # Running Python copies some pages too, which are not the dataset's.
    copied_bytes = min(reading.worker_copied_bytes, dataset.size_bytes * reading.workers)
    if copied_bytes < max(LEAST_BYTES, _LEAST_COPIED_BYTES * reading.workers):
        return None
    return Copying(process, dataset, copied_bytes, reading.workers)


def _in_an_early_release(process: StoredProcess) -> Iterator[Leak]:
    fields: dict[Memory, str] = {
        "host": "memory_bytes",
        "workers": "worker_memory_bytes",
        "device": "device_memory_bytes",
    }
    for memory, field in fields.items():
        series = from_readings(process, field)
        if series and (rise := rise_in(series, LEAST_BYTES + _compiled_bytes(process))):
            yield Leak(process, memory, rise, [], None)
            return


def _compiled_bytes(process: StoredProcess) -> float:
    return _BYTES_A_GRAPH * sum(each.is_tracing for each in process.compiles)


def _while_looping(series: Series, process: StoredProcess) -> Series | None:
    if (steps := steps_at(process, series.time_ns)) is None or not len(steps):
        return None
    is_kept = steps > 0
    return Series(series.time_ns[is_kept], steps[is_kept], series.size_bytes[is_kept])


def _in_a_worker(trainer: StoredProcess, worker: StoredProcess, end_ns: int) -> Leak | None:
    """What a worker gathers goes with it, so one that is started for each epoch does not count."""
    series = series_of([x for x in worker.memory_levels if x.step >= SETTLED], False)
    steps = steps_at(trainer, np.append(series.time_ns, end_ns))
    if steps is None or len(steps) < 2 or series.time_ns[-1] < end_ns - _WITH_THE_END_NS:
        return None
    has_died = trainer.failure or not trainer.end
    if steps[0] > _MOSTLY * steps[-1] * _MOSTLY and not has_died:
        return None
    return _leak(trainer, worker, "workers", series._replace(steps=steps[:-1]), True)


def _leak(
    trainer: StoredProcess, process: StoredProcess, memory: Memory, series: Series, between: bool
) -> Leak | None:
    is_on_device, searches = memory == "device", process.holder_searches
    rise = rise_in(series, LEAST_BYTES)
    if rise and rise.since_step <= SETTLED:
        rise = rise._replace(since_step=0)

    def holders_in(search: HolderSearch) -> list[HolderRecord]:
        found = (each for each in search.holders if each.is_on_device == is_on_device)
        return [_with_its_hook(each, process) for each in found]

    for search in reversed(searches):
        garbage = [each for each in holders_in(search) if each.growth == "cycle"]
        least = _LEAST_GARBAGE_BYTES
        if rise:
            so_far = np.interp(
                [rise.since_ns, search.level.time_ns], series.time_ns, series.lasting
            )
            least = max(_HELD * float(np.diff(so_far)[0]), _HELD * LEAST_BYTES)
        if garbage and garbage[0].size_bytes >= least:
            return Leak(trainer, memory, rise, garbage, search)
    if not rise:
        return None

    unheld, slack = 1.0, 0.0
    pairs = [each for each in pairwise(searches) if each[1].level.time_ns > rise.since_ns]
    for age, (before, search) in enumerate(reversed(pairs)):
        times_ns = [before.level.time_ns, search.level.time_ns]
        if (grown := float(np.diff(np.interp(times_ns, series.time_ns, series.lasting))[0])) <= 0:
            continue
        growing = sorted((x for x in holders_in(search) if x.growth), key=_gain, reverse=True)
        growing = [x for x in growing if _gain(x) >= _WORTH_NAMING * _gain(growing[0])]
        if sum(map(_gain, growing)) >= _HELD * grown:
            return Leak(trainer, memory, rise, growing, search)
        reached, in_slack = _gains_between(before, search, is_on_device)
        pinning = [each for each in growing if each.contents in ("tensors", "views", "graphs")]
        if pinning and in_slack >= _MOSTLY * grown and rise.grown_bytes >= _LEAST_PINNED_BYTES:
            return Leak(trainer, memory, rise, pinning, search, is_slack=True)
        # Not every node shows what it has saved, and none does before torch 2.6.
        graphs = [each for each in growing if each.contents == "graphs"]
        if graphs and reached + in_slack < _MOSTLY * grown:
            return Leak(trainer, memory, rise, graphs, search)
        # What a step holds while it runs is not comparable with what it holds at its edge.
        if (not age or unheld == 1) and search.level.is_in_step != between:
            unheld, slack = 1 - (reached + in_slack) / grown, in_slack / grown

    # A process that dies quickly has had only the last search, with nothing to compare.
    for search in searches[-1:]:
        alike = [x for x in holders_in(search) if not x.growth and x.place and x.items > SETTLED]
        if alike := [x for x in alike if _MOSTLY < x.size_bytes / rise.grown_bytes < 1 / _MOSTLY]:
            return Leak(trainer, memory, rise, alike[:1], search)
    if slack >= _MOSTLY and rise.grown_bytes >= _LEAST_SLACK_BYTES:
        return Leak(trainer, memory, rise, [], None, is_slack=True)
    least = LEAST_BYTES if is_on_device else LEAST_UNHELD_BYTES + _compiled_bytes(process)
    if unheld >= _MOSTLY and unheld * rise.grown_bytes >= least and (between or pairs):
        return Leak(trainer, memory, rise, [], searches[-1] if pairs else None)
    return None


def _with_its_hook(holder: HolderRecord, process: StoredProcess) -> HolderRecord:
    """No line of the script's names a table of hooks."""
    if holder.owner == "hooks" and holder.name.endswith("_hooks") and process.piled_hooks:
        return replace(holder, place=process.piled_hooks[-1].added_at)
    return holder


def _gain(holder: HolderRecord) -> int:
    return holder.size_bytes - holder.earlier_bytes


def _gains_between(
    before: HolderSearch, after: HolderSearch, is_on_device: bool
) -> tuple[int, int]:
    """In all that has a name, such as a larger batch; and in what malloc keeps."""
    if is_on_device:
        return max(0, after.device_bytes - before.device_bytes), 0
    slack = (after.heap_slack_bytes or 0) - (before.heap_slack_bytes or 0)
    return max(0, after.host_bytes - before.host_bytes), max(0, slack)
