"""Walks the script's objects from their names, and adds up the memory under each name.

It goes breadth first, so an object counts for its shortest path. A large container is measured by a
sample of its items, which is why a million of them take no longer than a hundred.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from stepwatch.record.memory import references, tensors
from stepwatch.record.memory.references import Shape
from stepwatch.system.attributes import stored
from stepwatch.system.unpatched import time

_SAMPLE, _LEAST_SAMPLE = 128, 8  # items of a container; and of one that is itself among many
_FEWEST = 2  # items, of a container whose sample was too large
_MOST_NAMED = 16  # items that a list may have for each to get a name, such as `callbacks[2]`
_MOST_KEYS = 64  # likewise of a dict, and the attributes of an object that is among many
_DEEPEST = 14  # names in a path
_MOST_UNDER_A_NAME = 8000  # objects, so that a huge tree leaves time for the other names
_NODES_FOR_AN_ITEM = 8  # of a graph, for each item of the sample that its tensor's place allows
_LARGE_BYTES = 1 << 24  # from which a buffer may be only partly written
_SMALL_BYTES = 4096  # up to which an object shares its page with others
_OVERHEAD_BYTES = 16  # of the allocator and the collector, for each object
_TENSOR_BYTES = 400  # on the host, for its shape and its Python object
_CHECK_EVERY = 256  # objects, between two readings of the clock
_TABLES = ("_modules", "_parameters", "_buffers")  # whose keys a module shows as attributes

Link = Literal["variable", "attribute", "item"]


@dataclass(slots=True)
class Size:
    """What lies under a name. Counts are estimates where it was sampled."""

    host: float = 0
    device: float = 0
    objects: float = 0
    small_bytes: float = 0  # of Python's objects
    tensors: float = 0
    array_bytes: float = 0
    graph_bytes: float = 0
    viewed_bytes: float = 0  # that tensors keep alive, and show only a small part of
    unwritten: float = 0  # bytes of large buffers, which take no memory yet

    def add(self, other: "Size") -> None:
        for name in self.__slots__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


@dataclass(slots=True, eq=False)
class NamedObject:
    """A variable, an attribute or one of a few items, with its value."""

    parent: "NamedObject | None"
    link: Link
    name: str  # an item's is its key or index, in brackets
    value: Any
    scope: Any = None  # a variable's code or globals, or the object that has the attribute
    size: Size = field(default_factory=Size)
    children: "list[NamedObject]" = field(default_factory=list)
    aliases: list[tuple[str, Any]] = field(default_factory=list)  # other names, with their scopes
    length: int | None = None  # of a container
    oldest_node: int | None = None  # of a tensor's graph
    visited: int = 0
    path: str = ""

    def __post_init__(self) -> None:
        self.path = self.path or f"{self.parent.path if self.parent else ''}/{self.name}"

    def chain(self) -> list["NamedObject"]:
        """From the variable down to this."""
        return [*(self.parent.chain() if self.parent else ()), self]

    def below(self) -> Iterator["NamedObject"]:
        yield self
        for child in self.children:
            yield from child.below()


def _count_references(values: list[Any]) -> Iterator[int]:
    return map(sys.getrefcount, values)


_OUR_REFERENCES = next(_count_references([object()]))


class Walk:
    """One walk. It holds all that it has seen, until `release()`."""

    def __init__(self, seconds: float, too_large: Mapping[str, int] = {}) -> None:
        """`too_large` says by their paths how often places were that for an earlier walk."""
        self._deadline, self._was_too_large = time.monotonic() + seconds, too_large
        self.seen: dict[int, Any] = {}
        self.too_large: set[str] = set()
        self.is_complete, self.was_cut_short = True, False
        self.may_enter: Callable[[object], bool] | None = None
        self._named: dict[int, NamedObject] = {}
        self._storages: set[int] = set()
        self._shapes: dict[int, tuple[Shape, Any]] = {}
        # With how many objects each stands for, how many items to take, and if those get names.
        self._queue = deque[tuple[Any, NamedObject, float, int, bool]]()
        self._graphs: list[tuple[Any, NamedObject, float, int, bool]] = []

    def continued(self, seconds: float) -> "Walk":
        """A walk with time of its own, which passes over all that this one has seen."""
        walk = Walk(seconds)
        walk.seen, walk._storages, walk._named = self.seen, self._storages, self._named
        return walk

    def release(self) -> None:
        """Let go of the script's objects. Places are in cycles, which would keep them alive."""
        for place in self._named.values():
            place.parent = None
        self._named.clear()
        self.seen.clear()

    def shape_of(self, value: object) -> tuple[Shape, Any]:
        if (shape := self._shapes.get(id(kind := type(value)))) is None:
            shape = self._shapes[id(kind)] = references.shape_of(kind)
        return shape

    def measure(self, roots: list[NamedObject]) -> list[NamedObject]:
        """Those of the roots that have anything of their own, with their sizes and children."""
        kept = [each for each in roots if self._name(each, _SAMPLE)]
        count = 0
        while self._queue and ((count := count + 1) % _CHECK_EVERY or self._has_time()):
            try:
                self._visit(*self._queue.popleft())
            except (RuntimeError, IndexError):  # another thread has changed it meanwhile
                continue
        self.too_large |= {x.path for _, x, *_ in self._queue if x.visited > _CHECK_EVERY}
        self._queue.clear()
        # Last, so that the parameters and batches that they have saved count for their own names.
        for each in self._graphs:
            if self._has_time():
                self._add_graph(*each)
        self._graphs.clear()
        for root in kept:
            for place in reversed(list(root.below())):
                if place.parent:
                    place.parent.size.add(place.size)
        return kept

    def _has_time(self) -> bool:
        self.was_cut_short |= time.monotonic() > self._deadline
        self.is_complete &= not self.was_cut_short
        return not self.was_cut_short

    def _name(self, place: NamedObject, quota: int) -> bool:
        """Queue a place's value, unless it has a name already or can hold nothing."""
        value = place.value
        shape, base = self.shape_of(value)
        if shape is Shape.NOTHING or (base and shape is Shape.SCALAR and _is_small(value, base)):
            return False
        if id(value) in self.seen or (self.may_enter and not self.may_enter(value)):
            if (known := self._named.get(id(value))) and place.link != "item":
                known.aliases.append((place.name, place.scope))
            return False
        self.seen[id(value)], self._named[id(value)] = value, place
        if times := self._was_too_large.get(place.path):
            times += shape is not Shape.CONTAINER
            # A few of its items may do, as of a list of models. Or else it is passed over.
            self.is_complete &= times == 1
            self._queue += [(value, place, 1.0, _FEWEST, False)] * (times == 1)
            return times == 1
        is_named = quota >= _LEAST_SAMPLE // 2 and place.path.count("/") < _DEEPEST
        self._queue.append((value, place, 1.0, max(quota, _LEAST_SAMPLE), is_named))
        return True

    def _add_child(
        self, parent: NamedObject, link: Link, name: str, value: Any, quota: int, scope: Any = None
    ) -> None:
        if value is not None and self._name(
            child := NamedObject(parent, link, name, value, scope), quota
        ):
            parent.children.append(child)

    def _add_unnamed(
        self, values: list[Any], place: NamedObject, weight: float, quota: int
    ) -> None:
        """What several items refer to is divided among them, or a sample would multiply it."""
        seen, may_enter = self.seen, self.may_enter
        for at, count in enumerate(list(_count_references(values))):
            if id(value := values[at]) not in seen and (not may_enter or may_enter(value)):
                seen[id(value)] = value
                share = max(1.0, weight / max(1, count - _OUR_REFERENCES))
                self._queue.append((value, place, share, quota, False))

    def _visit(
        self, value: Any, place: NamedObject, weight: float, quota: int, is_named: bool
    ) -> None:
        shape, base = self.shape_of(value)
        place.visited += 1
        if place.visited > _MOST_UNDER_A_NAME:
            self.too_large.add(place.path)
            self.is_complete = False
        elif shape is Shape.SCALAR:
            self._add_object(place, base.__sizeof__(value), weight)
        elif shape is Shape.CONTAINER:
            self._visit_container(value, base, place, weight, quota, is_named)
        elif shape is Shape.TENSOR:
            self._visit_tensor(value, place, weight, quota, is_named)
        elif shape is Shape.ARRAY:
            self._visit_array(value, base, place, weight, quota)
        elif shape is not Shape.NOTHING:
            self._add_object(place, references.own_bytes(value), weight)
            self._visit_object(value, place, weight, quota, is_named)

    def _add_object(self, place: NamedObject, size_bytes: int, weight: float) -> None:
        size, total = place.size, (size_bytes + _OVERHEAD_BYTES) * weight
        size.host += total
        size.objects += weight
        size.small_bytes += total * (size_bytes <= _SMALL_BYTES)

    def _visit_container(
        self, value: Any, base: Any, place: NamedObject, weight: float, quota: int, is_named: bool
    ) -> None:
        count = base.__len__(value)
        self._add_object(place, base.__sizeof__(value), weight)
        if value is place.value:
            place.length = count
        if type(value) is not base:
            self._visit_attributes(value, place, weight, quota, is_named)
        if not count:
            return
        if is_named and (named := _named_items(value, base, count)):
            for key, each in named:
                self._add_child(place, "item", f"[{key!r}]", each, quota // count)
            return
        is_a_record = base is dict and _FEWEST < quota < count <= _MOST_KEYS
        most = count if is_a_record else quota
        taken = min(count, most)
        sample = references.sample_of(value, base, most)
        self._add_unnamed(sample, place, weight * count / taken, max(_LEAST_SAMPLE, quota // taken))

    def _visit_object(
        self, value: Any, place: NamedObject, weight: float, quota: int, is_named: bool
    ) -> None:
        if is_named:
            self._visit_attributes(value, place, weight, quota, not _is_in_its_like(place))
            own = stored(value)
            self.seen[id(own)] = own
        # Without a name for them, an object's attributes need no dict made for them.
        others = references.referents_of(value)
        if (count := len(others)) > (most := max(quota, _MOST_KEYS)):
            others = [others[at] for at in references.spread(count, most)]
            weight, quota = weight * count / most, _LEAST_SAMPLE
        self._add_unnamed(others, place, weight, quota)

    def _visit_attributes(
        self, value: Any, place: NamedObject, weight: float, quota: int, is_named: bool
    ) -> None:
        attributes = references.attributes_of(value)
        if not is_named:
            values = list(attributes.values())
            del attributes
            self._add_unnamed(values, place, weight, quota)
            return
        for name in _TABLES:
            table: Any = attributes.get(name)
            if issubclass(type(table), dict):
                self.seen[id(table)] = table
                attributes |= {x: each for x, each in dict.items(table) if type(x) is str}
        for name, each in attributes.items():
            self._add_child(place, "attribute", name, each, _SAMPLE, value)

    def _visit_tensor(
        self, value: Any, place: NamedObject, weight: float, quota: int, is_named: bool
    ) -> None:
        self._add_object(place, _TENSOR_BYTES, weight)
        place.size.tensors += weight
        if not tensors.is_plain(type(value)):
            self._visit_attributes(value, place, weight, quota, False)
        storage = tensors.storage_of(value)
        added = (
            self._add_storage(place, storage, max(1.0, weight / storage.users)) if storage else 0
        )
        if storage and added and tensors.shows_little_of(value, storage):
            place.size.viewed_bytes += added
        is_large = storage and storage.size_bytes >= _LARGE_BYTES and not storage.is_on_device
        if storage and added and is_large and weight == 1:
            address = sys.modules["torch"]._C.TensorBase.untyped_storage(value).data_ptr()
            _take_off_unwritten(place, address, storage.size_bytes)
        if (gradient := tensors.gradient_of(value)) is not None:
            if of_gradient := tensors.storage_of(gradient):
                self._add_storage(place, of_gradient, weight)
        elif (node := tensors.graph_of(value)) is not None:
            self._graphs.append((node, place, weight, quota, value is place.value))

    def _add_storage(self, place: NamedObject, storage: tensors.Storage, weight: float) -> float:
        if storage.key in self._storages:
            return 0
        self._storages.add(storage.key)
        total = storage.size_bytes * weight
        place.size.device += total * storage.is_on_device
        place.size.host += total * (not storage.is_on_device)
        return total

    def _add_graph(
        self, node: Any, place: NamedObject, weight: float, quota: int, is_own: bool
    ) -> None:
        part = tensors.read_graph([node], quota * _NODES_FOR_AN_ITEM, self.seen)
        # The items of a sample may all lead into one long graph.
        weight = max(weight, part.scale) if part.scale > weight > 1 else weight * part.scale
        node_bytes = part.nodes * tensors.NODE_BYTES * weight
        place.size.host += node_bytes
        place.size.objects += part.nodes * weight
        saved_bytes = sum(self._add_storage(place, each, weight) for each in part.saved)
        place.size.graph_bytes += node_bytes + saved_bytes
        if is_own:
            place.oldest_node = part.oldest

    def _visit_array(
        self, value: Any, base: Any, place: NamedObject, weight: float, quota: int
    ) -> None:
        owner, size_bytes = [base.base.__get__(value)], base.nbytes.__get__(value)
        self._add_object(place, base.__basicsize__, weight)
        if owner[0] is not None:  # a view, or a mapped file
            self._add_unnamed(owner, place, weight, quota)
        else:
            place.size.host += size_bytes * weight
            place.size.array_bytes += size_bytes * weight
            if weight == 1 and size_bytes >= _LARGE_BYTES:
                address = base.__array_interface__.__get__(value)["data"][0]
                _take_off_unwritten(place, address, size_bytes)
        count = base.size.__get__(value)
        if base.dtype.__get__(value).kind == "O" and count and owner[0] is None:
            taken = min(count, quota)
            sample = [base.item(value, at) for at in references.spread(count, taken)]
            self._add_unnamed(sample, place, weight * count / taken, _LEAST_SAMPLE)


def _named_items(container: Any, base: Any, count: int) -> list[tuple[str | int, Any]]:
    """Those of a short sequence, or of a small dict whose keys are names."""
    if base is dict and count <= _MOST_KEYS:
        pairs = list(dict.items(container))
        return pairs if all(type(key) is str for key, _ in pairs) else []
    is_short = count <= _MOST_NAMED and base in (list, tuple, deque)
    return list(enumerate(base.__iter__(container))) if is_short else []


def _is_small(value: object, base: Any) -> bool:
    return bool(base.__sizeof__(value) <= _SMALL_BYTES)


def _take_off_unwritten(place: NamedObject, address: int, size_bytes: int) -> None:
    unwritten = size_bytes - tensors.resident_bytes(address, size_bytes)
    place.size.host -= unwritten
    place.size.unwritten += unwritten


def _is_in_its_like(place: NamedObject) -> bool:
    """As in a tree or a linked list, whose paths say nothing. Those of modules do."""
    kind, above = type(place.value), place.parent
    while above and type(above.value) is not kind:
        above = above.parent
    return bool(above) and "_modules" not in stored(place.value)
