"""Notes what a loader's first batch holds, which decides what workers would cost to send it."""

import math
import sys
import weakref
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from stepwatch.record import facts, faults
from stepwatch.record.native.uncompiled import uncompiled_wrapper
from stepwatch.record.steps.batches import shape_of_tensor
from stepwatch.store.records import BatchContents
from stepwatch.system.attributes import defined, stored

_MAX_OBJECTS = 256  # that are looked at, since a batch may hold lists of any length
_MAX_BYTES = 2**40  # a broadcast tensor can have any shape


def note_first_batch(iterator: object, pass_ns: int) -> None:
    """For a loader's iterator with no workers. Its later batches pass no code of ours."""
    fetcher = _torchs_attribute(iterator, "_dataset_fetcher")
    if (collate := _torchs_attribute(fetcher, "collate_fn")) is not None:
        fetcher.collate_fn = _FirstCollate(fetcher, collate, pass_ns)


def _torchs_attribute(owner: object, name: str) -> Any:
    """Not through `__dict__`, since asking for that slows each later use of the attributes."""
    is_torchs_own = str(defined(type(owner), "__module__")).startswith("torch.")
    return getattr(owner, name, None) if is_torchs_own else None


class _FirstCollate:
    """Stands in for a fetcher's collate function, and puts that back at the first call."""

    def __init__(self, fetcher: object, collate: Callable[[Any], Any], pass_ns: int) -> None:
        self._fetcher = weakref.ref(fetcher)  # a cycle would keep the dataset's iterator alive
        self._collate, self._pass_ns = collate, pass_ns

    @uncompiled_wrapper
    def __call__(self, samples: Any) -> Any:
        is_first = self._step_aside()
        try:
            batch = self._collate(samples)
        except BaseException as error:
            faults.hide_this_frame(error)
            raise
        if is_first:
            _note(batch, self._pass_ns)
        return batch

    @faults.guarded("looking into a batch")
    def _step_aside(self) -> bool:
        fetcher: Any = self._fetcher()
        if _torchs_attribute(fetcher, "collate_fn") is not self:
            return False
        fetcher.collate_fn = self._collate
        return True


@faults.guarded("looking into a batch")
def _note(batch: object, pass_ns: int) -> None:
    tensor_type = sys.modules["torch"].Tensor
    array_type = stored(sys.modules.get("numpy")).get("ndarray", ())
    tensors = size_bytes = 0
    found = [batch]
    seen = set[int]()
    for value in found:  # which grows meanwhile
        if id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), tensor_type):
            tensors += 1
            size_bytes += _tensor_bytes(value)
        elif issubclass(type(value), array_type):
            size_bytes += array_type.nbytes.__get__(value)
        else:
            found += islice(_parts(value), _MAX_OBJECTS - len(found))
    facts.add(BatchContents(pass_ns, tensors, min(size_bytes, _MAX_BYTES)))


def _parts(value: Any) -> Iterable[object]:
    """Through the methods of Python's own types, since a subclass's are the script's code."""
    if issubclass(type(value), list):
        return list.__iter__(value)
    if issubclass(type(value), tuple):
        return tuple.__iter__(value)
    return dict.values(value if issubclass(type(value), dict) else stored(value))


def _tensor_bytes(tensor: object) -> int:
    """0 where the shape does not say, as for a sparse or nested tensor."""
    torch, seen = sys.modules["torch"], shape_of_tensor(tensor)
    with torch._C.DisableTorchFunction():
        if not seen or torch.Tensor.layout.__get__(tensor) != torch.strided:
            return 0
        return int(math.prod(seen[0]) * torch.Tensor.dtype.__get__(tensor).itemsize)
