"""Reads a run for `stepwatch export`, one rank at a time, however many it has."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.reports.run_analysis import RunAnalysis
from stepwatch.analysis.run.rank_loops import ProcessLoop
from stepwatch.analysis.run.samples import loop_samples
from stepwatch.analysis.run.stages import split_by_stage
from stepwatch.analysis.trace.intervals import NEVER, Intervals
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.analysis.views import rows, stacks
from stepwatch.analysis.views.clocks import Clocks
from stepwatch.analysis.views.lanes import (
    ALWAYS,
    Group,
    loop_lanes,
    process_tracks,
    step_intervals,
    trace_groups,
    whole_loops,
)
from stepwatch.analysis.views.selection import Selection
from stepwatch.analysis.views.stacks import Profile
from stepwatch.analysis.views.trace_stacks import operators_by_phase
from stepwatch.loading.runs import check_stage, open_run, read_job
from stepwatch.loading.windows import open_window
from stepwatch.store.folder import by_rank
from stepwatch.store.reader import StoredProcess, StoredRun, read_processes
from stepwatch.store.records import WindowRecord
from stepwatch.system.errors import InputError
from stepwatch.system.units import listed
from stepwatch.traces.columns import Ints
from stepwatch.traces.errors import Unreadable


class _ChosenSteps(NamedTuple):
    """The steps of one loop that `--steps` selects."""

    source: ProcessLoop
    steps: Ints  # indices in its loop
    first: int  # the number of the loop's first step


class RunExport:
    """A run as a timeline, as stacks or as a table. Its `notes` grow as it is read."""

    default_stacks = "python"

    def __init__(
        self, folders: list[Path], stage: str | None, steps: Selection, ranks: Selection
    ) -> None:
        self._folders, self._stage, self._steps, self._ranks = folders, stage, steps, ranks
        self._run, files = read_job(folders)
        self.title, self.inputs = str(self._run.folder), list(map(str, files))
        groups = by_rank(files)
        self._files = {rank: own for rank, own in groups.items() if ranks.holds(rank)}
        if ranks.text and not self._files:
            known = listed(list(groups)) or "none"
            raise InputError(f"{self.title} has none of the ranks {ranks.text}. It has {known}")
        self.notes: list[str] = []
        if ranks.lacks(list(groups)):
            self.notes.append(f"Of the ranks {ranks.text}, it has only {listed([*self._files])}.")

    def groups(self) -> Iterator[Group]:
        clocks = Clocks(self._run.launches)
        for rank, analyses, processes in self._each_rank():
            is_whole = self._stage is None and not self._steps.text
            chosen = [
                x
                for analysis in analyses[: None if is_whole else 1]
                for x in self._chosen(analysis)
            ]
            clocks.add(processes, analyses[0].ranks.loops)
            for process in processes:
                own = [x for x in chosen if x.source.process.file_name == process.file_name]
                host = process.info.id.host
                beside = own or [x for x in chosen if x.source.process.info.id.host == host]
                during = ALWAYS if is_whole else _extent(beside, whole=not self._steps.text)
                title, shift_ns = _title(rank, process, bool(own)), clocks.shift_ns(process)
                loops = [
                    x for x in analyses[0].ranks.loops if x.process.file_name == process.file_name
                ]
                yield Group(title, shift_ns, [whole_loops(loops, analyses[0].setups, during)])
                for each in own:
                    yield Group(title, shift_ns, loop_lanes(*each, during))
                yield Group(title, shift_ns, process_tracks(process, during))
                for record, trace in self._windows(process, during):
                    late_ns = clocks.window_shift_ns(process, record, trace)
                    within = during if is_whole else during.shifted(shift_ns - late_ns)
                    yield from trace_groups(trace, f"{title}, operators", late_ns, within)
        self.notes += clocks.notes

    def profiles(self, kind: str) -> Iterator[Profile]:
        for rank, (analysis, *_), _ in self._each_rank():
            if kind == "python":
                yield from self._python_profiles(rank, analysis)
                continue
            for process in analysis.run.processes:
                for record, trace in self._windows(process, ALWAYS):
                    found = operators_by_phase(trace, on_device=kind == "kernels")
                    yield f"rank {rank}, window at step {record.first_step}", list(found.items())

    def rows(self, table: str) -> Iterator[rows.Row]:
        if table != "steps":
            if self._ranks.text:
                raise InputError(f"a run's {table} are of all its ranks. Leave out --ranks")
            yield from rows.report_rows(open_run(self._folders).only(self._stage).report(), table)
            return
        titles, steps = [rows.STEP_TITLES], 0
        for _, (analysis, *_), _ in self._each_rank():
            for each in self._chosen(analysis):
                yield from titles
                titles = []
                steps += len(each.steps)
                yield from rows.step_rows(*each, each.source.process.info.started_ns)
        if not (steps or titles):
            self.notes.append("The run has no steps. `--table functions` has where its time went.")

    def _python_profiles(self, rank: int, analysis: RunAnalysis) -> Iterator[Profile]:
        found = []
        for each, steps, _ in self._chosen(analysis):
            loop, samples = each.loop, loop_samples(each, each.loop)
            mask, phase_s = np.ones(len(samples), bool), loop.phase_s
            if self._steps.text:
                mask = np.isin(samples.step, steps)
                phase_s = loop.step_phase_ns[steps].sum(axis=0, dtype=np.float64) / 1e9
            found += list(stacks.in_order(samples, mask, phase_s)) if mask.any() else []
        yield f"rank {rank}", found
        loops = [] if self._steps.text else analysis.training_loops  # these samples span many steps
        setups = [] if self._steps.text else [x for x in analysis.setups if found or len(x.samples)]
        for name, parts in (
            ("set-up between trainings", [stacks.of_setup(x, stacks.whole) for x in setups]),
            ("loader workers", [stacks.of_workers(x, stacks.whole) for x in loops]),
            ("other threads", [stacks.of_threads(x, stacks.whole) for x in loops]),
        ):
            merged = stacks.added(parts)
            root = stacks.Name(name, "group")
            yield f"rank {rank}, {name}", [((root, *path), x) for path, x in merged.items()]

    def _each_rank(self) -> Iterator[tuple[int, list[RunAnalysis], list[StoredProcess]]]:
        """Each rank with its stages, the chosen or the main one first, and its processes."""
        names, count = dict[str, None](), 0
        for rank, files in self._files.items():
            processes, unreadable = read_processes(files)
            self.notes += [f"{name} can't be read, and is left out." for name in unreadable]
            stages = split_by_stage(StoredRun(self._run.folder, self._run.launches, processes, []))
            names |= dict.fromkeys(stages)
            if processes and (self._stage is None or self._stage in stages):
                analyses = [
                    RunAnalysis(x) for name, x in stages.items() if self._stage in (None, name)
                ]
                count = max(count, sum(len(x.loop.step_s) for x in analyses[0].ranks.loops))
                yield rank, analyses, processes
        if self._stage is not None:
            check_stage(self._stage, list(names), self._run.folder)
        if self._steps.text and not self._steps.holds(range(count)).any():
            known = f"It has 0 to {count - 1}" if count else "It has no steps"
            raise InputError(f"{self.title} has none of the steps {self._steps.text}. {known}")

    def _chosen(self, analysis: RunAnalysis) -> Iterator[_ChosenSteps]:
        for loops in analysis.ranks.ranks:
            first = 0
            for each in loops:
                numbers = first + np.arange(len(each.loop.step_s))
                yield _ChosenSteps(each, np.flatnonzero(self._steps.holds(numbers)), first)
                first += len(numbers)

    def _windows(
        self, process: StoredProcess, during: Intervals
    ) -> Iterator[tuple[WindowRecord, TraceData]]:
        for record in process.windows:
            path, recorded = process.window_path(record), record.recorded_ns
            # One that a newer one has replaced is gone.
            if path.is_file() and recorded and during & Intervals.between(*recorded):
                try:
                    yield record, open_window(path)
                except Unreadable as error:
                    self.notes.append(f"{path.name} {error}. It is left out.")


def _title(rank: int, process: StoredProcess, has_loop: bool) -> str:
    title = f"rank {rank} on {process.info.id.host}"
    if process.worker or not has_loop:
        return f"{title}, {'loader worker' if process.worker else 'process'} {process.info.id.pid}"
    return title


def _extent(chosen: list[_ChosenSteps], whole: bool) -> Intervals:
    """The time of the chosen steps, or of their whole loops."""
    during = NEVER
    for each, steps, _ in chosen:
        loop = Intervals.between(each.loop.start_ns, each.loop.end_ns)
        during |= loop if whole else Intervals.of(*step_intervals(each, steps))
    return during
