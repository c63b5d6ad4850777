"""What to call a holder, and what kind of thing it is."""

import functools
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from stepwatch.record.memory import references
from stepwatch.record.memory.walk import NamedObject, Size
from stepwatch.store.memory_records import (
    Contents,
)
from stepwatch.store.records import storable
from stepwatch.system.secrets import mask_code

LONGEST_NAME = 120  # characters
_MOSTLY = 0.5  # of a place's bytes, for one kind of contents or one attribute to stand for it
_LEAST_BYTES = 1e6  # under which a place is not worth a name
_CACHE = type(functools.cache(int))


def name_of(place: NamedObject) -> str:
    """A path to search for. It begins at the last of the user's classes, or else at a variable."""
    text = ""
    for each in place.chain():
        scope = each.scope
        if each.link == "item":
            text += each.name
        elif each.link == "variable":
            is_self = each.name == "self" and type(scope) is CodeType
            text = references.name_of(type(each.value)) if is_self else each.name
        elif type(scope) is FunctionType:
            text = each.name
        else:
            kind = scope if issubclass(type(scope), type) else type(scope)
            is_own = references.is_own_class(kind) and not each.name.endswith("_hooks")
            text = f"{references.name_of(kind) if is_own else text}.{each.name}"
    return storable(mask_code(text[-LONGEST_NAME:]))


def contents_of(size: Size) -> Contents:
    total = size.host + size.device
    if size.graph_bytes > _MOSTLY * total:
        return "graphs"
    if size.viewed_bytes > _MOSTLY * total:
        return "views"
    if size.array_bytes > _MOSTLY * total:
        return "arrays"
    return "objects" if size.small_bytes > _MOSTLY * total or not size.tensors else "tensors"


def owner_of(place: NamedObject) -> str:
    if type(place.value) is _CACHE:
        return "cache"
    chain = place.chain()
    if any(each.link == "attribute" and each.name.endswith("_hooks") for each in chain):
        return "hooks"
    bases = [base for each in chain[-2:] for base in references.bases_of(type(each.value))]
    metrics = ("torchmetrics", "torcheval", "ignite")
    return "metric" if any(references.package_of(each) in metrics for each in bases) else ""


def wrapped_by(value: object) -> object:
    return references.attributes_of(value).get("__wrapped__")


def fullness_of(value: Any) -> float | None:
    """Of a container that drops its oldest items."""
    if type(value) is _CACHE:
        info = _CACHE.cache_info(value)
        return info.currsize / info.maxsize if info.maxsize else None
    most = deque.maxlen.__get__(value) if issubclass(type(value), deque) else None
    return deque.__len__(value) / most if most else None


def is_a_table(place: NamedObject) -> bool:
    """A table is joined as an array is, and its attributes are of no interest."""
    return references.package_of(type(place.value)) in ("pandas", "polars")


def largest_under(places: list[NamedObject]) -> Iterator[NamedObject]:
    """For each, the innermost attribute that has most of its memory."""
    for place in places:
        while inner := [x for x in place.children if _total(x) > _MOSTLY * _total(place)]:
            if inner[0].link == "item":
                break
            place = inner[0]
        if _total(place) >= _LEAST_BYTES:
            yield place


def _total(place: NamedObject) -> float:
    return place.size.host + place.size.device
