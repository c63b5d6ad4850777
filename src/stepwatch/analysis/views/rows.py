"""Steps and a report's lists as rows for the CSV export, with the titles first."""

from collections.abc import Iterator, Sequence
from typing import Any, Final

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from stepwatch.analysis.run.rank_loops import ProcessLoop
from stepwatch.analysis.schema.parts import Finding, Phase, Training, Where
from stepwatch.analysis.schema.run import RunReport
from stepwatch.analysis.schema.trace import TraceReport, TraceSummary
from stepwatch.store.rows import PHASES, PHASES_IN_FORMAT_1
from stepwatch.traces.columns import Ints

Row = Sequence[object]

_PHASE_TITLES = [f"{name}_s" for name in PHASES]
# A column keeps its place for good, so the phases that came later follow `samples`.
STEP_TITLES: Final = (
    *("rank", "step", "start_s", "total_s", *_PHASE_TITLES[:PHASES_IN_FORMAT_1], "samples"),
    *_PHASE_TITLES[PHASES_IN_FORMAT_1:],
)
_TIMES_BEFORE_SAMPLES = STEP_TITLES.index("samples") - STEP_TITLES.index("start_s")
_BLOCK = 65536  # steps at a time, so that a long run's rows are never all in memory


def step_rows(each: ProcessLoop, steps: Ints, first: int, origin_ns: int) -> Iterator[Row]:
    loop, rank = each.loop, each.process.info.rank
    for block in np.array_split(steps, len(steps) // _BLOCK + 1):
        phase_s = loop.step_phase_ns[block].astype(np.float64) / 1e9
        start_s = (loop.step_start_ns[block] - origin_ns) / 1e9
        times = np.column_stack([start_s, phase_s.sum(axis=1), phase_s]).round(9).tolist()
        samples = loop.step_samples[block].tolist()
        for step, own, count in zip(block.tolist(), times, samples, strict=True):
            own.insert(_TIMES_BEFORE_SAMPLES, count or None)
            yield rank, first + step, *own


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
    settings = dict.fromkeys(name for x in items if isinstance(x, Training) for name in x.settings)
    for number, item in enumerate(items):
        row = asdict(item)
        if isinstance(item, Finding):
            where, _ = row.pop("where"), row.pop("actions")  # a list fits no cell
            row |= asdict(where) if where else dict.fromkeys(Where.__struct_fields__)
            row |= {name: row.pop(name) for name in ("holder", "since_step")}  # new ones go last
        elif isinstance(item, Training):
            own, findings = row.pop("settings"), row.pop("findings")
            top = {"finding": findings[0].kind if findings else None}
            row = {"training": number} | row | top | settings | own
        elif table == "step_phases":
            phases = {f"{name}_s": seconds for name, seconds in row.pop("phases").items()}
            row = {"step": row.pop("number")} | row | phases
        yield row
