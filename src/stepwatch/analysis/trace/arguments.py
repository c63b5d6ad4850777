"""An operator's recorded arguments, parsed from their JSON: shapes, values and message sizes."""

import math
from typing import Any

import msgspec

from stepwatch.traces.columns import EventDetail

_BYTES_PER_ELEMENT = {
    **dict.fromkeys(("bool", "byte", "char", "unsigned char", "signed char"), 1),
    **dict.fromkeys(("half", "bfloat16", "short", "short int"), 2),
    **dict.fromkeys(("float", "int"), 4),
    **dict.fromkeys(("double", "long", "long int"), 8),
}
_MAX_MESSAGE_BYTES = 2**50  # a larger size comes from a damaged file, and could overflow a sum


def json_list(text: bytes | str) -> list[Any]:
    """The list that some JSON holds, or an empty one if it holds anything else."""
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError:
        return []
    return value if isinstance(value, list) else []


def shapes_text(detail: EventDetail) -> str:
    return str(json_list(detail.dims)) if detail.dims else ""


def message_bytes(detail: EventDetail) -> int | None:
    """The size of the tensor that a collective was given, if that was recorded."""
    elements, dtype = detail.elements, detail.dtype
    try:
        if elements is None:
            shape, dtype = json_list(detail.dims)[0], json_list(detail.types)[0]
            elements = math.prod(map(int, shape))
        name = dtype.lower().removeprefix("c10::")
        size_bytes = elements * (1 if name.startswith("float8") else _BYTES_PER_ELEMENT[name])
    except (LookupError, TypeError, AttributeError, ValueError):
        return None
    return size_bytes if 0 <= size_bytes < _MAX_MESSAGE_BYTES else None
