"""Reads traces for `stepwatch export`, one at a time."""

import os
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from stepwatch.analysis.trace.intervals import Intervals
from stepwatch.analysis.trace.notes import LEFT_OUT
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.analysis.views import rows
from stepwatch.analysis.views.lanes import ALWAYS, Group, trace_groups
from stepwatch.analysis.views.selection import Selection
from stepwatch.analysis.views.stacks import Profile
from stepwatch.analysis.views.trace_stacks import operators_by_phase
from stepwatch.loading.sources import TraceFile
from stepwatch.loading.traces import each_trace, report_on_files
from stepwatch.system.errors import InputError
from stepwatch.system.units import listed

_HEADROOM_NS = 3600 * 10**9  # for traces that begin sooner, since viewers drop negative times


class TraceExport:
    """Traces as a timeline, as stacks or as a table. Its `notes` grow as they are read."""

    default_stacks = "operators"

    def __init__(self, sources: list[TraceFile], steps: Selection, ranks: Selection) -> None:
        self._sources, self._steps, self._ranks = sources, steps, ranks
        self.inputs = [each.location for each in sources if each.is_named or ".trace" in each.name]
        self.title = sources[0].name if len(sources) == 1 else f"{len(sources):,} traces"
        self.notes: list[str] = []

    def groups(self) -> Iterator[Group]:
        origin_ns: int | None = None
        known: dict[int, tuple[int, int]] = {}  # steps, on the common clock
        numbers: set[int] = set()
        for trace in self._traces():
            timeline, base_ns = trace.timeline, trace.columns.base_ns
            numbers.update(timeline.step_numbers)
            if origin_ns is None:
                starts = np.append(trace.host.rows.start_ns, trace.work.start)
                origin_ns = base_ns + int(starts.min() if len(starts) else 0)
                origin_ns -= _HEADROOM_NS * (len(self._sources) > 1)
            shift_ns = self._placed(trace, base_ns - origin_ns, known)
            chosen = self._steps.holds(timeline.step_numbers)
            during = Intervals.of(timeline.step_start[chosen], timeline.step_end[chosen])
            yield from trace_groups(
                trace, _title(trace), shift_ns, during if self._steps.text else ALWAYS
            )
        self._check("steps", self._steps, numbers)

    def profiles(self, kind: str) -> Iterator[Profile]:
        for trace in self._traces():
            if kind != "python" or trace.callers.has_stacks:
                found = operators_by_phase(trace, on_device=kind == "kernels")
                yield _title(trace), list(found.items())

    def rows(self, table: str) -> Iterator[rows.Row]:
        report = report_on_files(self._sources, "name")
        self.notes += [note for note in report.notes if note.startswith(LEFT_OUT)]
        self._check("ranks", self._ranks, {each.rank or 0 for each in report.traces})
        self._check("steps", self._steps, {x.number for y in report.traces for x in y.step_phases})
        traces = [
            replace(each, step_phases=[x for x in each.step_phases if self._steps.holds(x.number)])
            for each in report.traces
            if self._ranks.holds(each.rank or 0)
        ]
        return iter(rows.report_rows(replace(report, traces=traces), table))

    def _traces(self) -> Iterator[TraceData]:
        ranks = set()
        for trace in each_trace(self._sources, self.notes):
            ranks.add(rank := trace.columns.rank or 0)
            if self._ranks.holds(rank):
                yield trace
        self._check("ranks", self._ranks, ranks)

    def _placed(self, trace: TraceData, shift_ns: int, known: dict[int, tuple[int, int]]) -> int:
        """A trace's shift to the common clock, corrected if its own is wrong.

        It is, if its steps do not even overlap the same steps of the other ranks.
        """
        timeline = trace.timeline
        starts, ends = timeline.step_start + shift_ns, timeline.step_end + shift_ns
        edges = zip(starts.tolist(), ends.tolist(), strict=True)
        own = dict(zip(timeline.step_numbers, edges, strict=True))
        pairs = [(own[step], known[step]) for step in own.keys() & known.keys()]
        if pairs and not any(ours[0] < theirs[1] and theirs[0] < ours[1] for ours, theirs in pairs):
            self.notes.append(f"{trace.columns.file} is placed by its steps, not its clock.")
            return shift_ns - int(np.median([ours[0] - theirs[0] for ours, theirs in pairs]))
        known |= own | known
        return shift_ns

    def _check(self, what: str, wanted: Selection, found: set[int]) -> None:
        if wanted.text and not wanted.holds(sorted(found)).any():
            known = listed(sorted(found)) or "none"
            raise InputError(
                f"none of the {what} {wanted.text} is in {self.title}. Those there: {known}"
            )
        if wanted.lacks(list(found)):
            there = listed([x for x in sorted(found) if wanted.holds(x)])
            self.notes.append(f"Of the {what} {wanted.text}, it has only {there}.")


def _title(trace: TraceData) -> str:
    columns = trace.columns
    name = os.path.basename(columns.file)
    return name if columns.rank is None else f"rank {columns.rank}: {name}"
