"""FLOPs of matrix products, convolutions and attention, from their shapes. A multiply-add is 2."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from stepwatch.analysis.trace.arguments import json_list
from stepwatch.analysis.trace.host import HostTree
from stepwatch.analysis.trace.tree import Amounts, Rows
from stepwatch.traces.columns import EventDetail, EventKind

Shapes = list[list[int]]
_Rule = Callable[[Shapes, list[Any]], int]

_MAX_FLOPS = 2**56  # in one call. More comes from a damaged file, and could overflow a sum
_ATTENTION = (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
)
_FLAGS = {"True": True, "False": False}  # any other text is a KeyError, and so an unknown count


class Flops(NamedTuple):
    """The FLOPs of a trace's operators, by row."""

    counted: Amounts
    unknown: Amounts  # calls that have some, but whose arguments don't say how many

    @property
    def total(self) -> int | None:
        return None if len(self.unknown.rows) else sum(self.counted.values.tolist())


def _product(first: int) -> _Rule:
    def rule(shapes: Shapes, values: list[Any]) -> int:
        left, right = shapes[first : first + 2]
        return 2 * left[0] * prod(left[1:]) * (right[-1] if len(right) > 1 else 1)

    return rule


def _convolution(shapes: Shapes, values: list[Any]) -> int:
    (batch, _, *sizes), weight = shapes[:2]
    if _FLAGS[values[6]]:  # transposed: the input meets each weight
        return 2 * batch * prod(sizes) * prod(weight)
    # One number stands for every dimension.
    stride, padding, dilation = (
        (json_list(each) * len(sizes))[: len(sizes)] for each in values[3:6]
    )
    places = prod(
        (size + 2 * pad - apart * (kernel - 1) - 1) // step + 1
        for size, kernel, step, pad, apart in zip(
            sizes, weight[2:], stride, padding, dilation, strict=True
        )
    )
    return int(2 * batch * places * prod(weight))


def _convolution_backward(shapes: Shapes, values: list[Any]) -> int:
    gradient, source, weight = shapes[:3]
    batch, _, *places = source if _FLAGS[values[7]] else gradient
    for_input, for_weight, _ = json_list(values[10].lower())
    return 2 * batch * prod(places) * prod(weight) * int(for_input + for_weight)


def _attention(is_backward: bool) -> _Rule:
    def rule(shapes: Shapes, values: list[Any]) -> int:
        query, key, value = shapes[is_backward : is_backward + 3]
        pairs = prod(query[:-1]) * key[-2]
        # The backward pass computes the scores again, and two gradients for each product.
        widths = 3 * query[-1] + 2 * value[-1] if is_backward else query[-1] + value[-1]
        return 2 * pairs * widths

    return rule


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm", "_scaled_mm"), _product(0)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), _product(1)),
    **dict.fromkeys(("addmm_", "baddbmm_", "addbmm_", "addmv_"), _product(1)),
    "convolution": _convolution,
    "_convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **{f"_scaled_dot_product_{each}": _attention(False) for each in _ATTENTION},
    **{f"_scaled_dot_product_{each}_backward": _attention(True) for each in _ATTENTION},
    # Before 2022 these had no common operator above them, and their strides were not recorded.
    "cudnn_convolution_backward": lambda shapes, values: -1,
    "mkldnn_convolution_backward": lambda shapes, values: -1,
}


def count_flops(host: HostTree) -> Flops | None:
    """The FLOPs of each operator that has any, or None if no shapes were recorded."""
    details = host.columns.details
    if not any(each.dims for each in details):
        return None
    is_counted = host.named(rf"aten::({'|'.join(_RULES)})\Z", EventKind.OPERATOR)
    # One may be built from others, whose work is the same work.
    rows = np.flatnonzero(host.tree.top_level(is_counted))
    calls = host.rows.label[rows].astype(np.int64) * len(details) + host.rows.detail[rows]
    distinct, which = np.unique(calls, return_inverse=True)
    counts = [
        flops_of(host.labels[call // len(details)].name, details[call % len(details)])
        for call in distinct.tolist()
    ]
    flops = np.array([-1 if each is None else each for each in counts], np.int64)[which]
    rows, known = _working_operators(host, rows), flops >= 0
    return Flops(Amounts(rows[known], flops[known]), Amounts(rows[~known], -flops[~known]))


def _working_operators(host: HostTree, rows: Rows) -> Rows:
    """For each row, the one back end's operator to which it hands all its work, or else itself."""
    is_alike = host.named(r"aten::\w*(conv|attention)", EventKind.OPERATOR)
    alike = np.flatnonzero(is_alike)
    innermost = alike[np.append(alike[1:], len(is_alike)) >= host.tree.stop[alike]]
    first, stop = np.searchsorted(innermost, (rows, host.tree.stop[rows]))
    return np.where(stop - first == 1, np.append(innermost, 0)[first], rows)


def flops_of(name: str, detail: EventDetail) -> int | None:
    try:
        flops = _RULES[name.removeprefix("aten::")](_shapes(detail), json_list(detail.values))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        return None
    return flops if 0 <= flops < _MAX_FLOPS else None


def _shapes(detail: EventDetail) -> Shapes:
    """The sizes of each argument. One that is no tensor has an empty shape."""
    return [
        each if isinstance(each, list) and all(type(size) is int for size in each) else []
        for each in json_list(detail.dims)
    ]
