"""The memory under tensors and arrays, and in autograd's graphs. Call with torch functions off."""

import functools
import heapq
import mmap
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from stepwatch.system.attributes import defined

NODE_BYTES = 600  # of one node of a graph on the host, with its edges and shapes
_LONGEST_CHAIN = 30_000  # steps of a running sum that are followed, at 1.5 µs each
_LITTLE = 0.25  # of a block of memory
_LEAF = 2**64 - 1  # the sequence number of a node that accumulates a gradient


class Storage(NamedTuple):
    """A block of memory, which several tensors may view."""

    key: int
    size_bytes: int
    is_on_device: bool
    users: int  # tensors


class GraphPart(NamedTuple):
    """The newest nodes of a graph, which stand for all of it."""

    nodes: int
    saved: list[Storage]
    scale: float  # from the part to the whole
    oldest: int  # sequence number, which stays the same while a graph is added to


def is_plain(kind: type) -> bool:
    """Whether a class of tensors has memory of its own, and is no wrapper around others."""
    tensor = sys.modules["torch"].Tensor
    return bool(defined(kind, "__torch_dispatch__") is defined(tensor, "__torch_dispatch__"))


def storage_of(tensor: Any) -> Storage | None:
    torch = sys.modules["torch"]
    base = torch._C.TensorBase
    if not (is_plain(type(tensor)) and torch._C._has_storage(tensor)):
        return None
    if base.is_meta.__get__(tensor) or torch._is_functional_tensor(tensor):
        return None
    storage = base.untyped_storage(tensor)
    # One user is the object that we were just given, and a view keeps its base alive.
    users = torch._C._storage_Use_Count(storage._cdata) - 1 - base._is_view(tensor)
    return Storage(storage._cdata, storage.nbytes(), not base.is_cpu.__get__(tensor), max(1, users))


def shows_little_of(tensor: Any, storage: Storage) -> bool:
    """Whether it and its like, such as the other rows of a batch, view only a small part."""
    shown = sys.modules["torch"]._C.TensorBase.nbytes.__get__(tensor) * storage.users
    return bool(shown < _LITTLE * storage.size_bytes)


def gradient_of(tensor: Any) -> Any:
    base = sys.modules["torch"]._C.TensorBase
    return base.grad.__get__(tensor) if base.is_leaf.__get__(tensor) else None  # or torch warns


def graph_of(tensor: Any) -> Any:
    try:
        return sys.modules["torch"]._C.TensorBase.grad_fn.__get__(tensor)
    except RuntimeError:  # a view whose base has been changed in a way that autograd forbids
        return None


def read_graph(roots: list[Any], most_nodes: int, seen: dict[int, Any]) -> GraphPart:
    """The nodes that are not in `seen`, the newest first. They are added to it."""
    waiting: list[tuple[int, int, Any]] = []

    def add(node: Any) -> None:
        if node is not None and id(node) not in seen:
            seen[id(node)] = node
            heapq.heappush(waiting, (-node._sequence_nr(), id(node), node))

    for root in roots:
        add(root)
    newest = reached = max((-each[0] for each in waiting if -each[0] != _LEAF), default=0)
    nodes, saved = 0, list[Any]()
    while waiting and nodes < most_nodes:
        number, _, node = heapq.heappop(waiting)
        if -number == _LEAF:  # it keeps an input that has gradients, or a parameter
            leaf = getattr(node, "variable", None)
            if type(leaf) is sys.modules["torch"].Tensor:
                saved += [leaf, gradient_of(leaf)]
            continue
        nodes, reached = nodes + 1, -number
        saved += _saved_by(node)
        for each, _ in node.next_functions:
            add(each)
    left = [each for each in waiting if -each[0] != _LEAF]
    oldest = _oldest_under(max(left)[2]) if left else reached
    is_tensor = sys.modules["torch"].Tensor.__subclasscheck__
    kept = (each for each in saved if is_tensor(type(each)) and not _is_a_weight(each))
    storages = list(filter(None, map(storage_of, kept)))
    return GraphPart(nodes, storages, (newest - oldest + 1) / (newest - reached + 1), oldest)


def _is_a_weight(tensor: Any) -> bool:
    """Or a view of one, such as its transpose."""
    torch = sys.modules["torch"]
    base = torch._C.TensorBase._base.__get__(tensor)
    return issubclass(type(tensor if base is None else base), torch.nn.Parameter)


def _oldest_under(node: Any) -> int:
    number: int = node._sequence_nr()
    for _ in range(_LONGEST_CHAIN):
        before = number
        for each, _ in node.next_functions:
            if each is not None and (its := each._sequence_nr()) < number:
                node, number = each, its
        if number == before:
            break
    return number


def _saved_by(node: Any) -> Iterator[Any]:
    """As they were packed, since unpacking would run hooks. torch shows them from 2.6."""
    kind: Any = type(node)
    for getter in _getters(kind):
        try:
            saved = getter.__get__(node)
        except RuntimeError:  # a backward pass has freed them
            continue
        for each in saved if type(saved) in (tuple, list) else (saved,):
            yield getattr(each, "data", None)


@functools.lru_cache(maxsize=1024)
def _getters(kind: type) -> list[Any]:
    native = (vars(each) for each in kind.__mro__ if each.__module__ in ("builtins", "torch._C"))
    return [each for names in native for x, each in names.items() if x.startswith("_raw_saved_")]


def resident_bytes(address: int, size_bytes: int) -> int:
    """How much of a buffer has been written to. `zeros` and `empty` take no memory until then."""
    if sys.platform != "linux":
        return size_bytes
    ctypes, start = sys.modules["ctypes"], address - address % mmap.PAGESIZE
    pages = -(-(address + size_bytes - start) // mmap.PAGESIZE)
    flags = ctypes.create_string_buffer(pages)
    span = ctypes.c_void_p(start), ctypes.c_size_t(pages * mmap.PAGESIZE)
    if ctypes.CDLL(None).mincore(*span, flags):
        return size_bytes
    return min(size_bytes, int(pages - flags.raw.count(0)) * mmap.PAGESIZE)
