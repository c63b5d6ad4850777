"""Reads autograd's graph before a backward pass: types, shapes, and who needs each gradient."""

import math
import sys
from typing import Any, NamedTuple

from stepwatch.record.steps.batches import shape_of_tensor
from stepwatch.store.model_records import Shape

_MAX_NODES = 60_000  # in a step, which take a quarter of a second to read
# A loop gathers its results through these, so a chain of them shows no turn to need another.
_GATHERING = ("AddBackward", "SubBackward", "IndexPutBackward", "CatBackward", "torch::autograd::")
_BINARY_PRODUCTS = ("Mm", "Addmm", "Bmm", "Baddbmm", "Convolution")


class Node(NamedTuple):
    """One node of the graph, which is the gradient of one operator."""

    dtype: str
    depth: int  # the longest chain of operators that leads to it
    needless_share: float  # of its work
    output: Shape  # of a convolution
    gradients: int  # that it gives a product's two factors


class Leaf(NamedTuple):
    """A parameter that gets a gradient."""

    shape: Shape
    had_gradient: bool


class Graph:
    """The nodes of a step's backward passes, by sequence number. It keeps none of them alive."""

    def __init__(self, optimized: set[int]) -> None:
        self.nodes: dict[int, Node] = {}
        self.leaves: dict[int, Leaf] = {}  # by id
        self._optimized = optimized

    def read(self, roots: tuple[Any, ...], accumulates: bool) -> None:
        torch = sys.modules["torch"]
        with torch._C.DisableTorchFunction():
            tensors = [x for x in roots if issubclass(type(x), torch.Tensor)]
            waiting = [node for x in tensors if (node := torch.Tensor.grad_fn.__get__(x))]
            edges: dict[Any, list[Any]] = {}
            while waiting and len(edges) + len(self.nodes) <= _MAX_NODES:
                if (node := waiting.pop()) not in edges:
                    edges[node] = [each for each, _ in node.next_functions]
                    waiting += filter(None, edges[node])
            if not waiting:
                self._add(edges, accumulates)

    def _add(self, edges: dict[Any, list[Any]], accumulates: bool) -> None:
        leaf_type = sys.modules["torch"]._C._functions.AccumulateGrad
        needed = {x for x in edges if type(x) is leaf_type and self._is_needed(x, accumulates)}
        depths: dict[Any, int] = {}
        numbered = {x._sequence_nr(): x for x in edges if type(x) is not leaf_type}
        for number, node in sorted(numbered.items()):
            name, inputs = node.name(), [each for each in edges[node] if each is not None]
            depth = max((depths.get(each, 0) for each in inputs), default=0)
            depths[node] = depth = depth + (not name.startswith(_GATHERING))
            # This one runs a backward pass of its own, to parameters that are not in the graph.
            if not needed.isdisjoint(inputs) or name.startswith("CheckpointFunction"):
                needed.add(node)
            needless, factors, output = float(node not in needed), [], ()
            metadata = getattr(node, "_input_metadata", [])[:1]  # from torch 2.5
            if name.startswith(_BINARY_PRODUCTS):
                is_convolution = name.startswith("Convolution")
                factors = [
                    x for x in (edges[node][:2] if is_convolution else edges[node][-2:]) if x
                ]
                needless = sum(x not in needed for x in factors) / len(factors) if factors else 0
                output = tuple(metadata[0].shape) if is_convolution else ()
            dtype = str(metadata[0].dtype) if metadata else ""
            self.nodes.setdefault(number, Node(dtype, depth, needless, output, len(factors)))

    def _is_needed(self, leaf: Any, accumulates: bool) -> bool:
        torch, tensor = sys.modules["torch"], leaf.variable
        if not accumulates or type(tensor) is not torch.nn.Parameter:
            return True
        if id(tensor) not in self.leaves:
            shape = tuple((shape_of_tensor(tensor) or ((),))[0])
            self.leaves[id(tensor)] = Leaf(shape, tensor.grad is not None)
        return id(tensor) in self._optimized

    def unoptimized(self, sizes: dict[int, int]) -> dict[int, Leaf]:
        """The leaves that are in no optimizer, given the sizes of all tensors that are in one.

        There are none where optimizers may hold copies or shards of them in their place.
        """
        others = {key: leaf for key, leaf in self.leaves.items() if key not in sizes}
        unreached = sum(size for key, size in sizes.items() if key not in self.leaves)
        elements = sum(math.prod(leaf.shape) for leaf in others.values())
        distributed = sys.modules["torch"].distributed
        is_shared = distributed.is_available() and distributed.is_initialized()
        may_be_copies = unreached and (is_shared or unreached >= elements)
        return {} if may_be_copies or len(others) == len(self.leaves) else others
