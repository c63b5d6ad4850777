"""The names from which the script's objects are reached: its variables, and libraries' globals."""

import sys
from collections.abc import Iterator
from itertools import compress
from types import FrameType, ModuleType
from typing import Any

from stepwatch.record.memory import references
from stepwatch.record.memory.frames import package_of_frame, variables_of
from stepwatch.record.memory.walk import NamedObject
from stepwatch.system.attributes import stored
from stepwatch.system.unpatched import time

_GROWING = ("list", "dict", "set", "deque", "OrderedDict", "defaultdict")


def module_globals() -> list[dict[str, Any]]:
    modules = sys.modules.copy().values()
    return [stored(each) for each in modules if issubclass(type(each), ModuleType)]


def own_globals(frames: list[FrameType], modules: list[dict[str, Any]]) -> list[dict[str, Any]]:
    running = [each.f_globals for each in frames if not package_of_frame(each)]
    found = [*running, *filter(references.is_own_module, modules)]
    return list({id(each): each for each in found}.values())


def variables(frames: list[FrameType], modules: list[dict[str, Any]]) -> list[NamedObject]:
    """The user's globals, class attributes and local variables."""
    places = []
    for names in modules:
        module = id(names)
        for name, value in names.copy().items():
            if type(name) is not str or name.startswith("__"):
                continue
            places.append(
                NamedObject(None, "variable", name, value, names, path=f"{module}:{name}")
            )
            if issubclass(type(value), type) and references.is_own_class(value):
                places += _class_attributes(value)
    return places + _locals([each for each in frames if not package_of_frame(each)])


def library_variables(frames: list[FrameType]) -> list[NamedObject]:
    """Those of a trainer's loop, or a worker's."""
    return _locals(list(filter(package_of_frame, frames)))


def _locals(frames: list[FrameType]) -> list[NamedObject]:
    return [
        NamedObject(None, "variable", name, value, each.f_code, path=f"{id(each.f_code)}:{name}")
        for each in frames
        for name, value in variables_of(each).items()
    ]


def _class_attributes(kind: type) -> Iterator[NamedObject]:
    for name, value in references.names_in(kind).items():
        if type(name) is str and not name.startswith("__"):
            yield NamedObject(None, "attribute", name, value, kind, path=f"{id(kind)}:{name}")


class LibraryContainers:
    """The containers in libraries' globals and classes. Only those that grow are walked."""

    def __init__(self, modules: list[dict[str, Any]], seconds: float) -> None:
        deadline, collections = time.monotonic() + seconds, sys.modules["collections"]
        kinds = [list, dict, set, *(getattr(collections, x) for x in _GROWING[3:])]
        self._wanted, self._found = set(map(id, kinds)), list[tuple[Any, str, Any]]()
        classes: dict[int, type] = {}
        for names in modules:
            module = names.get("__name__")
            if type(module) is str and not module.startswith("stepwatch"):
                values = self._add(module, names.copy())
                classes |= {id(each): each for each in values if type(each) is type}
        for kind in classes.values():
            if time.monotonic() < deadline:
                self._add(kind, references.names_in(kind))
        self._lengths = [len(each[2]) for each in self._found]

    def _add(self, owner: str | type, names: dict[str, Any]) -> list[Any]:
        values = list(names.values())
        is_wanted = map(self._wanted.__contains__, map(id, map(type, values)))
        for name, value in compress(names.items(), is_wanted):
            if type(name) is str and not name.startswith("__") and value is not sys.modules:
                self._found.append((owner, name, value))
        return values

    def grown(self) -> Iterator[tuple[NamedObject, float]]:
        """Each with the share of its items that it had when it was first seen."""
        for (owner, name, value), before in zip(self._found, self._lengths, strict=True):
            if len(value) > before:
                prefix = owner if isinstance(owner, str) else references.name_of(owner)
                yield NamedObject(None, "variable", f"{prefix}.{name}", value), before / len(value)
