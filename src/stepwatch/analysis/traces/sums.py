"""Adds up rows of tables. Training processes use it, so it imports nothing heavy."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from stepwatch.analysis.traces.report import Operator

_Row = TypeVar("_Row", bound=Struct)


def flop_rate(flops: int | None, total_s: float, device_s: float | None) -> float | None:
    """An operator that launched nothing ran on the host."""
    return flops / (device_s or total_s) if flops and (device_s or total_s) else None


def total_operators(operators: Iterable[Operator]) -> list[Operator]:
    table = [
        replace(each, flops_per_s=flop_rate(each.flops, each.total_s, each.device_s))
        for each in sum_alike(operators, lambda x: (x.name, x.category, x.group))
    ]
    return sorted(table, key=lambda each: -each.total_s)


def sum_alike(rows: Iterable[_Row], key: Callable[[_Row], Hashable]) -> list[_Row]:
    alike: dict[Hashable, list[_Row]] = {}
    for row in rows:
        alike.setdefault(key(row), []).append(row)
    return [sum_of(each) for each in alike.values()]


def sum_of(rows: list[_Row]) -> _Row:
    """Numbers are added, and the rest is the first row's. A size that one lacks is unknown."""
    sums: dict[str, Any] = {}
    for name in rows[0].__struct_fields__:
        numbers = [x for row in rows if type(x := getattr(row, name)) in (int, float)]
        if numbers:
            is_unknown = len(numbers) < len(rows) and not name.endswith("_s")
            sums[name] = None if is_unknown else sum(numbers)
    return replace(rows[0], **sums)
