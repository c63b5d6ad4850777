"""Tells, when an optimizer is built, whether its weights are new or have been trained before."""

import gc
import math
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from stepwatch.capture.kineto import built_optimizer_types
from stepwatch.instrument.patches import Patches
from stepwatch.record import facts, faults
from stepwatch.record.native.core import core
from stepwatch.record.native.events import Event
from stepwatch.record.steps.batches import shape_of_tensor
from stepwatch.record.steps.counting import counts
from stepwatch.store.records import Model, storable
from stepwatch.system.attributes import stored

_MAX_KNOWN = 65536  # tensors, so that memory stays flat in a long sweep
_MAX_MODELS = 4096  # more are the inner loops of one training, and all get one number
_MAX_OPTIMIZERS = 256  # the latest, since an inner loop may build one in every step
_SETTINGS = ("lr", "weight_decay", "momentum")


class _Known(NamedTuple):
    """A tensor that an optimizer was given. A weak reference would keep torch from swapping it."""

    model: int
    size: int
    version: int
    optimizer: "weakref.ref[Any]"

    def is_still(self, size: int, version: int) -> bool:
        """As opposed to a new tensor at the same address, which no update has changed yet."""
        return size == self.size and (self.optimizer() is not None or version > self.version)


class Weights:
    """Numbers the models that optimizers are built for."""

    def __init__(self, on_new: Callable[[], object]) -> None:
        self._on_new = on_new
        self._known: dict[int, _Known] = {}
        self._models, self._unused = 0, (0, 0)
        self._optimizers = deque[weakref.ref[Any]](maxlen=_MAX_OPTIMIZERS)
        self._has_missed_some = False
        self._reset_at = -1  # the count of updates when weights were last set by other means

    def install(self, patches: Patches, torch: ModuleType) -> None:
        """Cross-validation often sets one model's weights anew for each fold."""
        is_compiling = torch.compiler.is_dynamo_compiling
        self._has_missed_some = bool(built_optimizer_types())

        def note_reset(*args: Any, **kwargs: Any) -> None:
            if not is_compiling():
                self._reset_at = counts().updates

        def note_layers_reset(layer: object) -> None:
            if id(stored(layer).get("_parameters", {}).get("weight")) in self._known:
                note_reset()

        patches.before(torch.nn.Module, "load_state_dict", note_reset)
        patches.before(torch.nn.Module, "apply", note_reset)
        patches.before(torch.nn.Linear, "reset_parameters", note_layers_reset)

    def optimizers(self) -> list[Any]:
        """Those that exist. Any that are older than the recording are searched for, once."""
        if self._has_missed_some:
            self._has_missed_some, kinds = False, built_optimizer_types()
            found = [x for x in gc.get_referrers(*kinds) if any(type(x) is y for y in kinds)]
            self._optimizers += map(weakref.ref, found)
        return list({id(x): x for each in self._optimizers if (x := each()) is not None}.values())

    @faults.guarded("telling trainings apart")
    def note(self, optimizer: Any) -> None:
        torch, groups = sys.modules["torch"], stored(optimizer).get("param_groups", ())
        with torch._C.DisableTorchFunction():
            tensors = {
                id(each): (math.prod(seen[0]), 0 if each.is_inference() else each._version)
                for group in groups
                for each in group["params"]
                if (seen := shape_of_tensor(each))
            }
        if self._reset_at == counts().updates or len(self._known) > _MAX_KNOWN:
            self._known, self._reset_at = {}, -1
        # Any, since a second stage may add far more weights than the first one trained.
        earlier = Counter(
            known.model
            for key, now in tensors.items()
            if (known := self._known.get(key)) and known.is_still(*now)
        )
        is_new = not earlier and self._models < _MAX_MODELS
        self._models += is_new
        number = earlier.most_common(1)[0][0] if earlier else self._models
        self._optimizers.append(owner := weakref.ref(optimizer))
        self._known |= {key: _Known(number, *now, owner) for key, now in tensors.items()}
        core.mark(Event.WEIGHTS, number << 1 | is_new)
        built = number, counts().updates
        if is_new or built == self._unused:  # the latest one is replaced before any update
            self._unused, parameters = built, sum(size for size, _ in tensors.values())
            facts.add(Model(core.now_ns(), number, parameters, _settings_of(optimizer)))
        if is_new:
            self._on_new()


def _settings_of(optimizer: object) -> dict[str, bool | int | float | str]:
    defaults = stored(optimizer).get("defaults", {})
    values = {name: defaults.get(name) for name in _SETTINGS}
    return {"optimizer": storable(type(optimizer).__name__)} | {
        name: float(value)
        for name, value in values.items()
        if issubclass(type(value), float) and 0 < float.__abs__(value) < math.inf
    }


def parameters_of(optimizers: list[Any]) -> list[Any]:
    groups = [group for each in optimizers for group in stored(each).get("param_groups", ())]
    return [each for group in groups for each in group["params"]]
