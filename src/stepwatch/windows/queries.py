"""What is asked of saved windows, in another process. Training imports only the names."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from stepwatch._parallel import OnProgress
    from stepwatch.analysis.traces.report import Operator


class Query(NamedTuple):
    paths: list[str]
    by_shape: bool = False
    stack_frames: int = 0


def grouped_operators(
    query: Query, on_progress: OnProgress
) -> list[tuple[Operator, str, list[str]]]:
    """Each row with its shapes, and its innermost frames."""
    from stepwatch._trace_files import open_trace
    from stepwatch.analysis.traces.operators import operators_by_shape_and_stack
    from stepwatch.analysis.traces.sums import total_operators
    from stepwatch.traces.sources import Source

    rows = total_operators(
        row
        for path in query.paths
        for row in operators_by_shape_and_stack(
            open_trace(Source(path, None)), query.by_shape, query.stack_frames
        )
    )
    parts = [(row, *(row.group or "").partition(";")[::2]) for row in rows]
    return [(row, shapes, stack.split(";")[::-1] if stack else []) for row, shapes, stack in parts]


def folded_stacks(request: tuple[str, bool], on_progress: OnProgress) -> str:
    from stepwatch._trace_files import open_trace
    from stepwatch.analysis.views.trace_stacks import operator_stacks
    from stepwatch.render.exports.folded import folded
    from stepwatch.traces.sources import Source

    path, on_device = request
    return folded(operator_stacks(open_trace(Source(path, None)), on_device))
