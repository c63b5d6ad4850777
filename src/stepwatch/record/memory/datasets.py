"""Finds what forked workers copy of a dataset by reading it."""

import sys
from types import FrameType

from stepwatch.record.memory import references, roots
from stepwatch.record.memory.describing import is_a_table, name_of
from stepwatch.record.memory.lines import Source
from stepwatch.record.memory.walk import NamedObject, Walk
from stepwatch.store.memory_records import (
    DatasetObjects,
)

_WALK_S = 0.1  # at the most


def objects_in(dataset: object, frames: list[FrameType]) -> DatasetObjects | None:
    """The attribute of a dataset that has the most in small objects, which a worker copies."""
    with sys.modules["torch"]._C.DisableTorchFunction():
        walk, modules = Walk(_WALK_S), roots.module_globals()
        walk.seen |= {id(each): each for each in modules}
        try:
            place = NamedObject(None, "variable", references.name_of(type(dataset)), dataset)
            walk.measure([place])
            while place.length is None and place.children and not is_a_table(place):
                place = max(place.children, key=lambda each: each.size.small_bytes)
            own = roots.own_globals(frames, modules)
            figures = round(place.size.small_bytes), round(place.size.objects)
            if not place.parent:  # the dataset is itself a list
                named = (each for each in roots.variables(frames, own) if each.value is dataset)
                return DatasetObjects(name_of(next(named, place)), *figures, None)
            line = Source(frames, own).setting(place.scope, place.name)
            return DatasetObjects(name_of(place), *figures, line)
        finally:
            walk.release()
