"""`key_averages()`: the table of operators, with the names that torch.profiler gives it."""

import json
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

from stepwatch.analysis.schema.trace import Operator
from stepwatch.analysis.trace import table_rows
from stepwatch.system.errors import InputError
from stepwatch.system.helper_processes import call_in_a_process

_TORCHS_KEYS = {
    "count": "calls",
    "cpu_time_total": "total_s",
    "self_cpu_time_total": "self_s",
    "device_time_total": "device_s",
    "self_device_time_total": "self_device_s",
    "cpu_memory_usage": "memory_bytes",
    "self_cpu_memory_usage": "self_memory_bytes",
    "device_memory_usage": "device_memory_bytes",
    "self_device_memory_usage": "self_device_memory_bytes",
}
_NO_ROW = Operator("Total", "operator", None, 0, 0, 0, *[None] * 8)
_GROUPED_OPERATORS = "stepwatch.api.window_queries:grouped_operators"
_MEANS = ("cpu_time", "device_time")


@dataclass(frozen=True)
class Average:
    """One operator's totals, like torch's `FunctionEventAvg`.

    As in torch, times are microseconds, and a figure that was not recorded is 0.
    """

    key: str
    count: int
    cpu_time_total: float
    self_cpu_time_total: float
    device_time_total: float
    self_device_time_total: float
    cpu_memory_usage: int
    self_cpu_memory_usage: int
    device_memory_usage: int
    self_device_memory_usage: int
    flops: int
    input_shapes: list[object]
    stack: list[str]  # the innermost frame first
    _row: Operator = field(repr=False)

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / self.count

    @property
    def device_time(self) -> float:
        return self.device_time_total / self.count


def average_of(row: Operator, shapes: str = "", stack: list[str] | None = None) -> Average:
    figures: dict[str, Any] = {
        theirs: (getattr(row, ours) or 0) * (1e6 if ours.endswith("_s") else 1)
        for theirs, ours in _TORCHS_KEYS.items()
    }
    try:
        input_shapes = json.loads(shapes or "[]")
    except ValueError:
        input_shapes = []
    return Average(
        row.name,
        flops=row.self_flops or 0,
        input_shapes=input_shapes,
        stack=stack or [],
        _row=row,
        **figures,
    )


def check_table_options(
    sort_by: str | None, row_limit: int | None
) -> tuple[str | None, int | None]:
    """Check the arguments of `table()`, and return them in our terms.

    The key is one of our columns or one of torch's means, and None stands for no limit.
    """
    key = sort_by
    if isinstance(key, str):
        key = key.replace("cuda", "device").replace("xpu", "device")
        key = _TORCHS_KEYS.get(key, key)
    if key is not None and key not in (*table_rows.SORT_KEYS, *_MEANS):
        allowed = ", ".join([*_TORCHS_KEYS, *_MEANS, *table_rows.SORT_KEYS])
        raise InputError(f"sort_by can't be {sort_by!r}. Give one of {allowed}")
    limit = None if row_limit == -1 else row_limit
    table_rows.check("name", row_limit=limit)
    return key, limit


class KeyAverages(list[Average]):
    """The operators' totals, one `Average` for each, like torch's `EventList`."""

    @property
    def self_cpu_time_total(self) -> float:
        return sum(each.self_cpu_time_total for each in self)

    def total_average(self) -> Average:
        sums: dict[str, Any] = {
            name: sum(getattr(each, name) for each in self) for name in (*_TORCHS_KEYS, "flops")
        }
        return replace(average_of(_NO_ROW), **sums)

    def table(self, sort_by: str | None = None, row_limit: int | None = 100, **torchs: Any) -> str:
        """The table as text in 80 columns, sorted by one of torch's keys or ours.

        The default is self time. With any of torch's other options, it has torch's layout.
        """
        if torchs:
            return torchs_table(self, {}, sort_by=sort_by, row_limit=row_limit or -1, **torchs)
        # Rich is slow to import, and a handler that only exports has no use for it.
        from stepwatch.render.terminal.layout import page
        from stepwatch.render.terminal.tables import operator_table

        key, limit = check_table_options(sort_by, row_limit)
        averages = list(self)
        if key in _MEANS:
            averages = sorted(self, key=lambda each: -getattr(each, key or ""))
            key = _TORCHS_KEYS[f"{key}_total"]
        rows = [each._row for each in averages]
        is_sorted = sort_by is not None and sort_by.endswith("_time")
        return page(
            lambda layout: [operator_table(rows, layout, key, limit, "row_limit", is_sorted)]
        )

    def __str__(self) -> str:
        return self.table()


def torchs_table(
    averages: list[Average], columns: dict[str, bool], nested: Container[str] = (), **options: Any
) -> str:
    """The table as torch itself lays it out.

    `columns` has options of torch's EventList. `nested` names are never at the top level.
    """
    from torch import cuda
    from torch.autograd.profiler_util import EventList, FunctionEventAvg

    on_device = any(each.self_device_time_total for each in averages)
    device = ("cuda" if cuda.is_available() else "device") if on_device else None
    rows = EventList(use_device=device, **columns)
    for average in averages:
        rows.append(row := FunctionEventAvg())
        vars(row).update(vars(average))
        # With no rows for kernels, the total is that of the operators' own device time.
        row.node_id, row.use_device, row.is_legacy = -1, device, True
        row.cpu_parent = row if average.key in nested else None
    return str(rows.table(**options))


def key_averages(
    operators: list[Operator], paths: list[str], by_shape: bool, stack_frames: int
) -> KeyAverages:
    """The operators' totals by name, or by shape and stack too.

    Those two groupings are read from the traces at `paths`, in another process.
    """
    if not isinstance(stack_frames, int) or stack_frames < 0:
        raise InputError(f"group_by_stack_n can't be {stack_frames!r}. Give 0 or more")
    if not (paths and (by_shape or stack_frames)):
        return KeyAverages(map(average_of, operators))
    rows: list[tuple[Operator, str, list[str]]] = call_in_a_process(
        _GROUPED_OPERATORS, (paths, bool(by_shape), stack_frames)
    )
    return KeyAverages(average_of(*each) for each in rows)
