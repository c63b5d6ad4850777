"""An operator's recorded arguments, from their JSON."""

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


def listed(text: bytes | str) -> list[Any]:
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError:
        return []
    return value if isinstance(value, list) else []


def shapes_text(detail: EventDetail) -> str:
    return str(listed(detail.dims)) if detail.dims else ""


def message_bytes(detail: EventDetail) -> int | None:
    """What a collective was given."""
    elements, dtype = detail.elements, detail.dtype
    try:
        if elements is None:
            shape, dtype = listed(detail.dims)[0], listed(detail.types)[0]
            elements = math.prod(map(int, shape))
        name = dtype.lower().removeprefix("c10::")
        size_bytes = elements * (1 if name.startswith("float8") else _BYTES_PER_ELEMENT[name])
    except (LookupError, TypeError, AttributeError, ValueError):
        return None
    return size_bytes if 0 <= size_bytes < 2**50 else None
