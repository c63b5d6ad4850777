"""Looks into a batch that is no plain tensor or container, and runs none of the script's code."""

import math
import sys
from collections.abc import Iterable, Sized
from itertools import chain, islice
from typing import Any, cast

from stepwatch.record import faults
from stepwatch.system.attributes import defined, stored

_DEPTH, _BREADTH = 3, 8  # of the containers that are looked into, as in the core


@faults.guarded("measuring batches")
def look_into(value: object) -> tuple[Any, bool] | dict[Any, Any] | None:
    """An array's shape and whether it is on a device; or the dict that a UserDict holds."""
    kind = type(value)
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return shape_of_tensor(value)
    if issubclass(kind, array := vars(sys.modules.get("numpy", sys)).get("ndarray", ())):
        return array.shape.__get__(value), False
    attributes = stored(value)
    if "shape" in attributes:
        return attributes["shape"], False
    if type(graphs := graphs_in(attributes)) is int:
        return (graphs,), False
    data = attributes.get("data")
    return data if issubclass(type(data), dict) else None


def graphs_in(attributes: dict[str, Any]) -> object:
    """The number of graphs in a batch of PyTorch Geometric's, whose arrays count nodes."""
    store = attributes.get("_store", attributes.get("_global_store"))
    return attributes.get("_num_graphs", stored(store).get("_num_graphs"))


def first_tensor(batch: object, depth: int = _DEPTH) -> Any:
    """A batch's `input_ids`, or else the first tensor in it. None if it holds none."""
    kind = type(batch)
    if issubclass(kind, sys.modules["torch"].Tensor):
        return batch
    parts: Iterable[object] = ()
    if issubclass(kind, tuple | list):
        parts = (tuple if issubclass(kind, tuple) else list).__iter__(cast(Any, batch))
    elif issubclass(
        type(held := batch if issubclass(kind, dict) else stored(batch).get("data")), dict
    ):
        parts = chain([dict.get(cast(Any, held), "input_ids")], dict.values(cast(Any, held)))
    found = (first_tensor(each, depth - 1) for each in islice(parts, _BREADTH if depth else 0))
    return next((each for each in found if each is not None), None)


def tokens_in(tensor: Any) -> int:
    """Its size if it looks like token ids, padding included: whole numbers in rows. Otherwise 0."""
    torch, seen = sys.modules["torch"], tensor is not None and shape_of_tensor(tensor)
    if not seen or len(seen[0]) != 2:
        return 0
    with torch._C.DisableTorchFunction():
        return math.prod(seen[0]) * (torch.Tensor.dtype.__get__(tensor) in (torch.long, torch.int))


def stored_length(source: object) -> int:
    """Of one of torch's samplers or datasets, or 0 where only the script's code could tell."""
    kind, attributes = type(source), stored(source)
    if any(kind is each for each in (list, tuple, range)):  # `in` would ask its metaclass
        return len(cast(Sized, source))
    if kind is sys.modules["torch"].Tensor:
        seen = look_into(source)
        return seen[0][0] if isinstance(seen, tuple) and seen[0] else 0
    data = sys.modules["torch.utils.data"]
    if kind is data.TensorDataset:
        tensors = attributes.get("tensors")
        return stored_length(tensors[0]) if type(tensors) is tuple and tensors else 0
    if kind is data.Subset:
        return stored_length(attributes.get("indices"))
    is_whole = attributes.get("_num_samples") is None
    if is_whole and (kind is data.SequentialSampler or kind is data.RandomSampler):
        return stored_length(attributes.get("data_source"))
    return 0


def shape_of_tensor(tensor: Any) -> tuple[tuple[int, ...], bool] | None:
    """With whether it is on a device. None where only the script's code could tell."""
    torch = sys.modules["torch"]
    base, dispatch = torch.Tensor, defined(type(tensor), "__torch_dispatch__")
    # A subclass may be asked for its sizes there.
    is_torchs = str(defined(type(tensor), "__module__")).startswith("torch.")
    if not (is_torchs or dispatch is defined(base, "__torch_dispatch__")):
        return None
    with torch._C.DisableTorchFunction():
        if base.is_nested.__get__(tensor):
            return None
        return base.shape.__get__(tensor), not base.is_cpu.__get__(tensor)
