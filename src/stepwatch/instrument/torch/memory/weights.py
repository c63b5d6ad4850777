"""The memory of a model's parameters, its gradients, its optimizers' state and its activations."""

import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from stepwatch.instrument import trainer_stages
from stepwatch.instrument.torch.weights import parameters_of
from stepwatch.record.memory import tensors
from stepwatch.record.memory.frames import package_of_frame, variables_of
from stepwatch.record.native.core import core
from stepwatch.store.memory_records import MemoryUse
from stepwatch.system.attributes import defined, stored

_MOST_NODES = 2000  # of a graph, at 15 µs each. They stand for the rest
_MOST_ATTRIBUTES = 256  # of an object that may be a trainer, with a model among them


def read_weights(optimizers: list[Any], frames: list[FrameType]) -> MemoryUse:
    """Frozen weights are in no optimizer, so the frames' variables are searched for modules."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        trained = [x for x in parameters_of(optimizers) if torch.Tensor.requires_grad.__get__(x)]
        held = [*parameters_of(optimizers), *_in_modules(_modules_in(frames))]
        storages = _storages(held)
        is_on_device = any(each.is_on_device for each in storages)

        def total(values: Iterable[Any]) -> int:
            return sum(x.size_bytes for x in _storages(values) if x.is_on_device == is_on_device)

        states = [x for each in optimizers for x in dict.values(stored(each).get("state", {}))]
        state = [value for each in states if type(each) is dict for value in each.values()]
        return MemoryUse(
            time_ns=core.now_ns(),
            is_on_device=is_on_device,
            parameter_bytes=sum(x.size_bytes for x in storages if x.is_on_device == is_on_device),
            gradient_bytes=total(trained),
            optimizer_bytes=total(state) if states else None,
            expected_optimizer_bytes=sum(
                _copies(x) * total(parameters_of([x])) for x in optimizers
            ),
        )


def saved_bytes(roots: tuple[Any, ...], optimizers: list[Any]) -> int | None:
    """What autograd has saved for a backward pass, but for the weights themselves."""
    torch = sys.modules["torch"]
    if not defined(torch._C._autograd.SavedTensor, "data"):
        return None
    with torch._C.DisableTorchFunction():
        nodes = [tensors.graph_of(each) for each in roots if issubclass(type(each), torch.Tensor)]
        part = tensors.read_graph(nodes, _MOST_NODES, {})
        weights = _storages(parameters_of(optimizers))
    is_on_device = any(each.is_on_device for each in weights or part.saved)
    saved = {x.key: x.size_bytes for x in part.saved if x.is_on_device == is_on_device}
    return round(sum(saved[key] for key in saved.keys() - {x.key for x in weights}) * part.scale)


def _storages(values: Iterable[Any]) -> list[tensors.Storage]:
    """Each once. A sharded tensor has this rank's part inside it."""
    tensor, found = sys.modules["torch"].Tensor, {}
    for each in values:
        if shard := defined(type(each), "_local_tensor"):
            each = shard.__get__(each)
        if issubclass(type(each), tensor) and (storage := tensors.storage_of(each)):
            found[storage.key] = storage
    return list(found.values())


def _copies(optimizer: object) -> int:
    """Of the weights, that its state will take. Of an optimizer of another's, none is assumed."""
    kind, defaults = type(optimizer), stored(optimizer).get("defaults", {})
    if not kind.__module__.startswith("torch.optim"):
        return 0
    if "betas" in defaults or "rho" in defaults:
        return 2 + (defaults.get("amsgrad") is True)
    has_momentum = type(momentum := defaults.get("momentum")) is float and momentum > 0
    return has_momentum + (kind.__name__ in ("RMSprop", "Adagrad"))


def _modules_in(frames: list[FrameType]) -> list[Any]:
    module, values = sys.modules["torch"].nn.Module, trainer_stages.models_in_training()
    for frame in frames:
        variables = variables_of(frame)
        values += variables.values()
        if not package_of_frame(frame):
            values += frame.f_globals.copy().values()
        if len(attributes := stored(variables.get("self"))) <= _MOST_ATTRIBUTES:
            values += attributes.copy().values()
    return [each for each in values if issubclass(type(each), module)]


def _in_modules(modules: list[Any]) -> Iterator[Any]:
    seen = set[int]()
    while modules:
        if id(module := modules.pop()) not in seen:
            seen.add(id(module))
            for name in ("_modules", "_parameters", "_buffers"):
                table: Any = stored(module).get(name)
                if issubclass(type(table), dict):
                    values = list(dict.values(table))
                    modules += values * (name == "_modules")
                    yield from values * (name != "_modules")
