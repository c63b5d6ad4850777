"""Searches the script's objects for what holds its memory, and for what has grown."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from stepwatch.record.memory import garbage, roots
from stepwatch.record.memory.cycles import holders_in_cycles
from stepwatch.record.memory.describing import (
    contents_of,
    fullness_of,
    is_a_table,
    largest_under,
    name_of,
    owner_of,
    wrapped_by,
)
from stepwatch.record.memory.host import heap_slack_bytes
from stepwatch.record.memory.lines import Source
from stepwatch.record.memory.walk import NamedObject, Size, Walk
from stepwatch.record.native.core import core
from stepwatch.record.places import own_function, place_in
from stepwatch.store.memory_records import (
    Growth,
    HolderRecord,
    HolderSearch,
    MemoryLevel,
)

_WALK_S, _OTHERS_S = 0.3, 0.1  # the longest for the script's objects, and for each other part
_MOST_HOLDERS = 6  # of each memory
_LEAST_BYTES = 1e6  # that a holder must gain, unless it gains tensors, which can pin the heap
_EXPLAINED = 0.25  # of the growth. With less, the next search takes in old garbage and libraries
_WIDE_SEARCHES = 3  # and one at the end, since each lists all of the process's objects
_MOSTLY = 0.5  # of a place's objects, or of its gain
_MANY_ALIKE = 3  # items that all grow, for which their container stands
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)|(?<=\[)\d+(?=\])")


class _Earlier(NamedTuple):
    """What is kept of a place from one search to the next. It refers to nothing of the script's."""

    size: Size
    identity: int
    length: int | None
    oldest_node: int | None
    is_whole: bool = True  # or else the walk ran out of time, and the size may be too small


@dataclass
class _Suspect:
    place: NamedObject
    growth: Growth | None
    size: Size
    earlier: Size
    items: int = 0


class HolderFinder:
    """Each search is compared with the one before. Call it on the thread that trains."""

    def __init__(self, *, may_search_widely: bool = True) -> None:
        """A forked worker may not, since it would copy each page that has an object on it."""
        self._by_path: dict[str, _Earlier] = {}
        self._by_identity: dict[int, _Earlier] = {}
        self._too_large = Counter[str]()
        self._wants_wide, self._may_be_dead, self.has_explained = False, True, False
        self._libraries: roots.LibraryContainers | None = None
        self._may_search_widely, self._wide_left = may_search_widely, _WIDE_SEARCHES

    def search(
        self,
        frames: list[FrameType],
        level: MemoryLevel,
        grown_bytes: int,
        *,
        is_last: bool = False,
    ) -> HolderSearch:
        """`grown_bytes` is since the search before. The last also names what is only large."""
        with sys.modules["torch"]._C.DisableTorchFunction():
            is_wide = self._may_search_widely and (is_last or self._wants_wide)
            dead = garbage.find_garbage(with_old=is_wide) if is_wide or self._may_be_dead else {}
            modules = roots.module_globals()
            if is_wide and not (is_last or self._libraries):
                self._libraries = roots.LibraryContainers(modules, _OTHERS_S)
            own = roots.own_globals(frames, modules)
            walk, source = Walk(_WALK_S, self._too_large), Source(frames, own)
            walk.seen |= {id(each): each for each in (*modules, *own, sys.modules)}
            try:
                places = self._measure(walk, frames, own)
                suspects = [each for place in places for each in self._suspects(place)]
                holders = list(_holders(suspects, source))
                self._may_be_dead = _gained(holders) < _EXPLAINED * grown_bytes or not holders
                holders += holders_in_cycles(dead, walk.continued(_OTHERS_S), source)
                self.has_explained = _gained(holders) > _EXPLAINED * grown_bytes
                is_open = not self.has_explained and bool(self._by_path)
                self._wide_left = 0 if is_wide and self.has_explained else self._wide_left - is_wide
                self._wants_wide = is_open and not is_wide and self._wide_left > 0
                if is_last:
                    large = [
                        _Suspect(x, None, x.size, Size(), x.length or 0)
                        for x in largest_under(places)
                    ]
                    holders += _holders(large, source)
                self._remember(places, walk)
                host, device = (sum(getattr(x.size, y) for x in places) for y in ("host", "device"))
            finally:
                walk.release()
                dead.clear()
        figures = round(host), round(device), heap_slack_bytes(), walk.is_complete
        return HolderSearch(level, core.now_ns(), holders, *figures)

    def _measure(
        self, walk: Walk, frames: list[FrameType], own: list[dict[str, Any]]
    ) -> list[NamedObject]:
        """The user's names come first, since those are what they can search for."""
        places = walk.measure(roots.variables(frames, own))
        places += walk.measure(roots.library_variables(frames))
        for place, old_share in self._libraries.grown() if self._libraries else ():
            if walk.measure([place]) and place.path not in self._by_path:
                size = Size(place.size.host * old_share, place.size.device * old_share)
                self._by_path[place.path] = _Earlier(size, id(place.value), 0, None)
            places.append(place)
        return places

    def _remember(self, places: list[NamedObject], walk: Walk) -> None:
        self._too_large.update(walk.too_large)
        self._by_path = {
            each.path: _Earlier(
                each.size,
                id(each.value),
                each.length,
                each.oldest_node,
                not (walk.was_cut_short or each.path in walk.too_large),
            )
            for place in places
            for each in place.below()
        }
        self._by_identity = {x.identity: x for x in self._by_path.values() if x.length is not None}

    def _suspects(self, place: NamedObject) -> list[_Suspect]:
        """The outermost places that have gained items, and the values that have grown."""
        earlier = self._by_path.get(place.path)
        if place.length is not None and not earlier:  # reached by another path than last time
            earlier = self._by_identity.get(id(place.value))
        if earlier and (growth := _growth_of(place, earlier)):
            return [_Suspect(place, growth, place.size, earlier.size, place.length or 0)]
        inner = [each for child in place.children for each in self._suspects(child)]
        items = [each for each in inner if each.place.parent is place]
        if earlier and place.length and len(items) == len(inner) > _MANY_ALIKE:
            return [_Suspect(place, inner[0].growth, place.size, earlier.size, place.length)]
        return inner


def _gained(holders: list[HolderRecord]) -> int:
    return sum(each.size_bytes - each.earlier_bytes for each in holders)


def _growth_of(place: NamedObject, earlier: _Earlier) -> Growth | None:
    now, then = place.size, earlier.size
    gained = max(now.host - then.host, now.device - then.device)
    has_more_objects = gained > 0 and now.objects >= then.objects + _MANY_ALIKE
    if place.oldest_node is not None and place.oldest_node == earlier.oldest_node:
        return "items" if has_more_objects else None  # each step adds to the one graph
    if gained < _LEAST_BYTES and not (gained > 0 and now.tensors >= then.tensors + _MANY_ALIKE):
        return None
    # A tensor with another graph is a new one, though it may have got the old one's address.
    is_same = id(place.value) == earlier.identity and place.oldest_node is None
    if place.length is not None and place.length > (earlier.length or 0):
        return "items" if is_same else "value"
    own_objects = now.objects - sum(each.size.objects for each in place.children)
    if not earlier.is_whole:
        return None
    if own_objects <= _MOSTLY * now.objects and not is_a_table(place):
        return None  # it is in one of the places below
    if then.unwritten - now.unwritten > _MOSTLY * gained:
        return "buffer"
    return "items" if is_same and has_more_objects else "value"


def _holders(suspects: list[_Suspect], source: Source) -> Iterator[HolderRecord]:
    """Those of one name, such as the same attribute of each layer, count as one."""
    merged: dict[tuple[str, Growth | None], _Suspect] = {}
    for each in suspects:
        key = _INDEX.sub("*", name_of(each.place)), each.growth
        total = merged.setdefault(key, _Suspect(each.place, each.growth, Size(), Size()))
        total.size.add(each.size)
        total.earlier.add(each.earlier)
        total.items += each.items
    for memory in ("device", "host"):
        gains = {x: getattr(y.size, memory) - getattr(y.earlier, memory) for x, y in merged.items()}
        for key in sorted(gains, key=gains.__getitem__, reverse=True)[:_MOST_HOLDERS]:
            if gains[key] > 0 and (holder := _holder(merged[key], memory, source)):
                yield holder


def _holder(suspect: _Suspect, memory: str, source: Source) -> HolderRecord | None:
    place, size, growth = suspect.place, suspect.size, suspect.growth
    addition = source.adding_to(place) if growth or place.length or place.oldest_node else None
    line, owner = addition and addition.place, owner_of(place)
    # A batch, or the model of a sweep, is larger than the one before without keeping it.
    # A metric's call copies its state and joins it, in code that is not the script's.
    is_state = owner == "metric" and not place.name.startswith("_")
    if growth == "value" and not (is_state or (addition and addition.joins)):
        return None
    if owner == "cache" and (function := own_function(wrapped_by(place.value))):
        line = place_in(function.__code__)
    size_bytes, fullness = getattr(size, memory), fullness_of(place.value)
    capacity = size_bytes / fullness if fullness else 0 if addition and addition.is_capped else None
    if issubclass(type(place.scope), sys.modules["torch"].optim.Optimizer):
        capacity = 0  # it gains state as layers are unfrozen
    if growth == "buffer":
        capacity = size_bytes + size.unwritten
    return HolderRecord(
        name=name_of(place),
        growth=growth,
        contents=contents_of(size),
        is_on_device=memory == "device",
        size_bytes=round(size_bytes),
        earlier_bytes=round(getattr(suspect.earlier, memory)),
        items=suspect.items,
        place=line,
        capacity_bytes=None if capacity is None else round(capacity),
        owner=owner,
    )
