"""How tables of operators and modules are split, sorted and cut. It imports nothing heavy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from stepwatch._errors import InputError

if TYPE_CHECKING:
    from stepwatch.analysis.traces.report import Module, Operator

GROUPINGS: Final = ("name", "shape", "stack", "module")
SORT_KEYS: Final = (
    "calls",
    "total_s",
    "self_s",
    "device_s",
    "self_device_s",
    "memory_bytes",
    "self_memory_bytes",
    "device_memory_bytes",
    "self_device_memory_bytes",
    "flops",
    "flops_per_s",
)


def check(by: str, sort_by: str = "total_s", row_limit: int | None = None) -> None:
    for name, value, allowed in (("by", by, GROUPINGS), ("sort_by", sort_by, SORT_KEYS)):
        if value not in allowed:
            raise InputError(f"{name} can't be {value!r}. Give one of {', '.join(allowed)}")
    if row_limit is not None and not (isinstance(row_limit, int) and row_limit >= 0):
        raise InputError(f"row_limit can't be {row_limit!r}. Give 0 or more, or None for all")


def arranged(operators: list[Operator], sort_by: str, row_limit: int | None) -> list[Operator]:
    """Largest first, and rows without that figure last."""

    def key(operator: Operator) -> tuple[bool, float]:
        value = getattr(operator, sort_by)
        return value is None, -(value or 0)

    return sorted(operators, key=key)[:row_limit]


def costliest(modules: list[Module], limit: int | None) -> list[tuple[Module, int]]:
    """Still in the tree's order, each with its depth. None is kept without those that it is in."""
    kept = {each.path for each in sorted(modules, key=lambda each: -each.cost_s)[:limit]}
    depths: dict[str | None, int] = {None: -1}
    for each in modules:
        if each.path in kept and each.parent in depths:
            depths[each.path] = depths[each.parent] + 1
    return [(each, depths[each.path]) for each in modules if each.path in depths]
