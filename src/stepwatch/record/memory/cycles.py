"""Names what dead objects hold, and the cycle that keeps them."""

from collections.abc import Iterator
from gc import is_tracked
from typing import Any

from stepwatch.record.memory import garbage, references
from stepwatch.record.memory.describing import LONGEST_NAME, contents_of, largest_under, name_of
from stepwatch.record.memory.lines import Source
from stepwatch.record.memory.references import Shape
from stepwatch.record.memory.walk import NamedObject, Walk
from stepwatch.store.memory_records import (
    HolderRecord,
)
from stepwatch.store.records import storable

_MANY_ALIKE = 3  # dead objects of one kind, from which they are piling up


def holders_in_cycles(dead: dict[int, Any], walk: Walk, source: Source) -> Iterator[HolderRecord]:
    """`walk` goes on from that of the live objects, so that nothing counts twice."""
    walk.may_enter = lambda value: id(value) in dead or not is_tracked(value)
    objects = [x for x in dead.values() if walk.shape_of(x)[0] in (Shape.OBJECT, Shape.FUNCTION)]
    objects = [each for each in objects if references.name_of(type(each)) != "cell"]
    containers = [x for x in dead.values() if walk.shape_of(x)[0] is Shape.CONTAINER]
    groups: dict[str, list[NamedObject]] = {}
    for anchors in (objects, containers):
        places = [NamedObject(None, "variable", garbage.label_of(each), each) for each in anchors]
        for each in largest_under(walk.measure(places)):
            groups.setdefault(name_of(each), []).append(each)
    for memory in ("device", "host"):
        sizes = {x: sum(getattr(y.size, memory) for y in group) for x, group in groups.items()}
        name = max(sizes, key=sizes.__getitem__, default="")
        if not name or not sizes[name] or len(group := groups[name]) < _MANY_ALIKE:
            continue
        links = list(garbage.links_of(garbage.cycle_above(group[0].chain()[0].value, dead)))
        lines = (
            garbage.own_place(each) or (source.setting(each, attribute) if attribute else None)
            for each, attribute in links
        )
        labels = (".".join(filter(None, (garbage.label_of(each), x))) for each, x in links)
        yield HolderRecord(
            name=name,
            growth="cycle",
            contents=contents_of(group[0].size),
            is_on_device=memory == "device",
            size_bytes=round(sum(sizes.values())),
            earlier_bytes=0,
            items=len(group),
            place=next(filter(None, lines), None),
            cycle=storable(" -> ".join(labels)[:LONGEST_NAME]),
        )
