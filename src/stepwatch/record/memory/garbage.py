"""Finds the objects that only a collection would free, without collecting.

It does what the collector does to find them: whatever has no more references than the others in
the set account for, and is not reached from one that has, is garbage.
"""

import gc
import operator
import sys
from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain, compress, repeat
from types import CellType, FrameType, FunctionType
from typing import Any

from stepwatch.record.memory import references
from stepwatch.record.places import place_in
from stepwatch.store.model_records import SourceLine
from stepwatch.system.attributes import stored

_NEWEST = 15_000  # objects of each generation. Garbage is newer than the last full collection
_MOST_LISTED = 10_000_000  # objects, which take a tenth of a second and 80 MB to list
_YOUNGEST, _MOST_YOUNG = 3000, 50_000  # likewise, for a look that takes 10 ms or so
_LARGEST = 5000  # items of a container. A larger one is taken to be alive
_SIZED = frozenset(map(id, (list, dict, set, tuple, deque)))
_LONGEST_SEARCH = 2000  # objects, for the way around a cycle


def find_garbage(*, with_old: bool) -> dict[int, Any]:
    """By id. Only `with_old` are objects looked at that have outlived some collections.

    Call this before making many objects, which would be the newest.
    """
    with_old &= sys.getallocatedblocks() <= _MOST_LISTED
    if gc.get_count()[0] > (_MOST_LISTED if with_old else _MOST_YOUNG):  # collections are off
        return {}
    objects = _with_tuples(_newest([0, 1, 2], _NEWEST) if with_old else _newest([0, 1], _YOUNGEST))
    ids = list(map(id, objects))
    outside = Counter(dict(zip(ids, map(sys.getrefcount, objects), strict=True)))
    ours = next(map(sys.getrefcount, [object()]))
    inside = Counter(map(id, gc.get_referents(*objects)))
    garbage = dict(zip(ids, objects, strict=True))
    reached = {key for key in ids if outside[key] - ours > inside[key]}
    while reached:
        referents = gc.get_referents(*map(garbage.pop, reached))
        reached = garbage.keys() & map(id, referents)
    return garbage


def _newest(generations: list[int], most: int) -> list[Any]:
    """Without tuples, since a thread that is building one fails if we hold it too."""
    listed, kept = list[Any](), list[Any]()
    tails = map(operator.itemgetter(slice(-most, None)), map(gc.get_objects, generations))
    others = compress(listed, map(operator.is_not, map(type, listed), repeat(tuple)))
    # Lazily, so that one call does it all and no other thread runs in between.
    deque(
        chain(map(listed.extend, tails), map(kept.extend, [others]), map(list.clear, [listed])), 0
    )
    newest = [each for each in kept if each is not kept]
    kept.clear()
    return newest


def _with_tuples(listed: list[Any]) -> list[Any]:
    """Each once, with the tuples that they hold, and without large containers."""
    others = (each for each in listed if each is not listed)
    objects = {id(x): x for x in others if id(type(x)) not in _SIZED or len(x) <= _LARGEST}
    holders = list(objects.values())
    while holders:
        inner = (x for x in gc.get_referents(*holders) if type(x) is tuple and len(x) <= _LARGEST)
        tuples = {id(x): x for x in inner if id(x) not in objects and gc.is_tracked(x)}
        objects |= tuples
        holders = list(tuples.values())
    return list(objects.values())


def label_of(value: object) -> str:
    """What to call an object that has no name."""
    if type(value) is FrameType:
        return f"the frame of {value.f_code.co_name}"
    if type(value) is FunctionType:
        return value.__code__.co_name
    return references.name_of(type(value))


def cycle_above(start: object, garbage: dict[int, Any]) -> list[Any]:
    """The objects around a cycle that keeps this one alive, in the order of their references."""
    referrers: dict[int, list[int]] = {}
    for key, each in garbage.items():
        # Reading an object's attributes has given it a dict, which is no part of the garbage.
        for referent in map(id, (*stored(each).values(), *gc.get_referents(each))):
            referrers.setdefault(referent, []).append(key)
    tried, key = set[int](), id(start)
    while key not in tried and len(tried) < _LONGEST_SEARCH:
        tried.add(key)
        if way := _way_back(key, referrers):
            return [garbage[each] for each in way]
        key = next((each for each in referrers.get(key, ()) if each not in tried), key)
    return []


def _way_back(start: int, referrers: dict[int, list[int]]) -> list[int]:
    next_of, waiting = dict[int, int](), deque([start])
    while waiting and start not in next_of and len(next_of) < _LONGEST_SEARCH:
        key = waiting.popleft()
        for referrer in referrers.get(key, ()):
            if referrer not in next_of:
                next_of[referrer] = key
                waiting.append(referrer)
    way = [start] if start in next_of else []
    while way and next_of[way[-1]] != start:
        way.append(next_of[way[-1]])
    return way


def links_of(cycle: list[Any]) -> Iterator[tuple[Any, str]]:
    """The objects of a cycle that are no mere containers, each with the attribute that goes on."""
    for at, each in enumerate(cycle):
        if id(type(each)) in _SIZED or type(each) is CellType:
            continue
        following = [id(cycle[(at + ahead) % len(cycle)]) for ahead in (1, 2)]
        names = {id(value): name for name, value in references.attributes_of(each).items()}
        yield each, next((names[key] for key in following if key in names), "")


def own_place(value: object) -> SourceLine | None:
    """Where a frame ended, or a function begins, if it is the user's."""
    if type(value) is FrameType and references.is_own_module(value.f_globals):
        return place_in(value.f_code, value.f_lineno)
    if type(value) is FunctionType and references.is_own_module(value.__globals__):
        return place_in(value.__code__)
    return None
