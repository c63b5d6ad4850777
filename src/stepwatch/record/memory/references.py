"""What an object holds and what it refers to, found without running any code of its class."""

import enum
import gc
import sys
import types
import weakref
from array import array
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from stepwatch.record.memory.frames import contents_of
from stepwatch.record.sampling.code_facts import package_of_file
from stepwatch.system.attributes import defined, stored

_GOLDEN = 0.6180339887498949  # spreads a sample evenly, and falls in step with no pattern
_of_class = {x: vars(type)[f"__{x}__"].__get__ for x in ("name", "module", "mro", "dict")}
_basic_size = vars(type)["__basicsize__"].__get__
_SCALARS = (str, bytes, bytearray, array, int, float, complex)
_CONTAINERS = (list, dict, tuple, deque, set, frozenset)
_NO_DATA = (
    *(type, types.ModuleType, types.CodeType, types.NoneType, weakref.ref, enum.Enum),
    *(*weakref.ProxyTypes, types.WrapperDescriptorType, types.MethodDescriptorType),
)
_PIXEL_BYTES = {"1": 1, "L": 1, "P": 1, "I;16": 2}  # Pillow takes four for any other mode


class Shape(enum.Enum):
    """The ways in which an object is looked into."""

    NOTHING = enum.auto()
    SCALAR = enum.auto()
    CONTAINER = enum.auto()
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    FUNCTION = enum.auto()
    OBJECT = enum.auto()


def shape_of(kind: type) -> tuple[Shape, Any]:
    """With the built-in class whose methods read it."""
    if type.__subclasscheck__(sys.modules["torch"].Tensor, kind):
        return Shape.TENSOR, None
    if (ndarray := stored(sys.modules.get("numpy")).get("ndarray")) and issubclass(kind, ndarray):
        return Shape.ARRAY, ndarray
    if issubclass(kind, _NO_DATA) or package_of(kind) == "stepwatch":
        return Shape.NOTHING, None
    for shape, bases in ((Shape.SCALAR, _SCALARS), (Shape.CONTAINER, _CONTAINERS)):
        if base := next((each for each in bases if issubclass(kind, each)), None):
            return shape, base
    return Shape.FUNCTION if kind is types.FunctionType else Shape.OBJECT, None


def name_of(kind: type) -> str:
    return str.__str__(_of_class["name"](kind))


def module_of(kind: type) -> str:
    try:
        module = _of_class["module"](kind)
    except AttributeError:
        return ""
    return module if type(module) is str else ""


def package_of(kind: type) -> str:
    return module_of(kind).partition(".")[0]


def bases_of(kind: type) -> tuple[type, ...]:
    bases: tuple[type, ...] = _of_class["mro"](kind)
    return bases


def names_in(kind: type) -> dict[str, Any]:
    return dict(_of_class["dict"](kind))


def is_own_module(names: dict[str, Any]) -> bool:
    """Whether these are the globals of a module that the user wrote, or of a notebook."""
    file = names.get("__file__")
    if type(file) is not str:
        return type(name := names.get("__name__")) is str and name == "__main__"
    return file.endswith(".py") and not package_of_file(file, names)


def is_own_class(kind: type) -> bool:
    return is_own_module(stored(sys.modules.get(module_of(kind))))


def sample_of(container: Any, base: Any, most: int) -> list[Any]:
    """Up to so many items, or a dict's keys and values. None of the others is touched."""
    count = base.__len__(container)
    if base is dict:  # which can only be read from its ends
        items = dict.items(container)
        first = list(islice(items, most if count <= most else most // 2))
        last = list(islice(reversed(items), min(most, count) - len(first)))
        return [each for pair in first + last for each in pair]
    if count <= most or base in (set, frozenset):
        return list(islice(base.__iter__(container), most))
    return [base.__getitem__(container, at) for at in spread(count, most)]


def spread(count: int, most: int) -> Iterator[int]:
    """An index from each of so many equal parts."""
    for at in range(most):
        first, stop = at * count // most, (at + 1) * count // most
        yield first + int(at * _GOLDEN % 1 * (stop - first))


def attributes_of(value: object) -> dict[str, Any]:
    """Those in its dict and its slots, or a function's closure and default arguments."""
    found = {x: each for x, each in stored(value).copy().items() if type(x) is str}
    if type(value) is types.FunctionType:
        code, defaults = value.__code__, value.__defaults__ or ()
        found |= zip(code.co_freevars, map(contents_of, value.__closure__ or ()), strict=False)
        found |= zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
        return found
    for kind in bases_of(type(value)) if defined(type(value), "__slots__") else ():
        for name, slot in names_in(kind).items():
            if type(slot) is types.MemberDescriptorType and not name.startswith("__"):
                try:
                    found[name] = slot.__get__(value)
                except AttributeError:  # it has not been set
                    continue
    return found


def referents_of(value: object) -> list[Any]:
    """All that the garbage collector knows it to hold, with no names."""
    if type(value) is types.FunctionType:  # but for its globals
        return list(attributes_of(value).values())
    return gc.get_referents(value)


def own_bytes(value: object) -> int:
    """Of an object that is no container, with any buffer that its native class tells of."""
    kind = type(value)
    if module_of(kind).startswith("PIL."):
        own = stored(value)
        size, mode = own.get("_size"), own.get("_mode")
        if own.get("_im", own.get("im")) is not None and type(size) is tuple and type(mode) is str:
            return int(size[0] * size[1] * _PIXEL_BYTES.get(mode, 4))
    sizeof = defined(kind, "__sizeof__")
    is_native = type(sizeof) is types.MethodDescriptorType
    return int(sizeof(value) if is_native else _basic_size(kind))
