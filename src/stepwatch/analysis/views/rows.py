"""Steps and a report's lists as rows for the CSV export, with the titles first."""

from collections.abc import Iterator, Sequence
from typing import Any, Final

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from stepwatch.analysis.run.rank_loops import ProcessLoop
from stepwatch.analysis.schema.parts import Finding, Phase, Where
from stepwatch.analysis.schema.run import RunReport
from stepwatch.analysis.schema.trace import TraceReport, TraceSummary
from stepwatch.store.rows import PHASES
from stepwatch.traces.columns import Ints

Row = Sequence[object]

STEP_TITLES: Final = ("rank", "step", "start_s", "total_s", *(f"{x}_s" for x in PHASES), "samples")
_BLOCK = 65536  # steps at a time, so that a long run's rows are never all in memory


def step_rows(each: ProcessLoop, steps: Ints, first: int, origin_ns: int) -> Iterator[Row]:
    loop, rank = each.loop, each.process.info.rank
    for block in np.array_split(steps, len(steps) // _BLOCK + 1):
        phase_s = loop.step_phase_ns[block].astype(np.float64) / 1e9
        start_s = (loop.step_start_ns[block] - origin_ns) / 1e9
        times = np.column_stack([start_s, phase_s.sum(axis=1), phase_s]).round(9).tolist()
        samples = loop.step_samples[block].tolist()
        for step, own, count in zip(block.tolist(), times, samples, strict=True):
            yield rank, first + step, *own, count or None


def report_rows(report: RunReport | TraceReport, table: str) -> list[Row]:
    """One of a report's tables. Those of traces have each row's file and rank in front."""
    if isinstance(report, RunReport) or table == "findings":
        rows = list(_flattened(report, table))
    else:
        rows = [
            {"file": trace.file, "rank": trace.rank} | row
            for trace in report.traces
            for row in _flattened(trace, "step_phases" if table == "steps" else table)
        ]
    return [list(rows[0]), *(list(each.values()) for each in rows)] if rows else []


def _flattened(
    source: RunReport | TraceReport | TraceSummary, table: str
) -> Iterator[dict[str, Any]]:
    items: list[Struct] | dict[str, Phase] = getattr(source, table, [])
    if isinstance(items, dict):
        yield from ({"phase": name} | asdict(phase) for name, phase in items.items())
        return
    for item in items:
        row = asdict(item)
        if isinstance(item, Finding):
            where, _ = row.pop("where"), row.pop("actions")  # a list fits no cell
            row |= asdict(where) if where else dict.fromkeys(Where.__struct_fields__)
        elif table == "step_phases":
            phases = {f"{name}_s": seconds for name, seconds in row.pop("phases").items()}
            row = {"step": row.pop("number")} | row | phases
        yield row
