"""Reads saved windows for their methods. It runs in a helper process, which leaves the GIL free."""

from __future__ import annotations

from stepwatch.analysis.schema.trace import Operator
from stepwatch.analysis.trace.operators import operators_by_shape_and_stack
from stepwatch.analysis.trace.table_rows import total_operators
from stepwatch.analysis.views.trace_stacks import operator_stacks
from stepwatch.loading.sources import TraceFile
from stepwatch.loading.traces import open_trace
from stepwatch.render.exports.folded import folded
from stepwatch.system.helper_processes import OnProgress


def grouped_operators(
    request: tuple[list[str], bool, int], on_progress: OnProgress
) -> list[tuple[Operator, str, list[str]]]:
    """The operators' totals, each with its shapes and its innermost frames."""
    paths, by_shape, stack_frames = request
    rows = total_operators(
        row
        for path in paths
        for row in operators_by_shape_and_stack(
            open_trace(TraceFile(path, None)), by_shape, stack_frames
        )
    )
    parts = [(row, *(row.group or "").partition(";")[::2]) for row in rows]
    return [(row, shapes, stack.split(";")[::-1] if stack else []) for row, shapes, stack in parts]


def folded_stacks(request: tuple[str, bool], on_progress: OnProgress) -> str:
    path, on_device = request
    return folded(operator_stacks(open_trace(TraceFile(path, None)), on_device))
