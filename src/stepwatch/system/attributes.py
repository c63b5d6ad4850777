"""Reads the script's objects without running their properties or `__getattr__`."""

from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

_mro_of, _names_of = vars(type)["__mro__"].__get__, vars(type)["__dict__"].__get__


def stored(value: object) -> dict[str, Any]:
    """The attributes that an object holds itself, as `vars()` would give them."""
    getter = defined(type(value), "__dict__")
    is_pythons = type(getter) in (GetSetDescriptorType, MemberDescriptorType)
    attributes = getter.__get__(value) if is_pythons else None
    return attributes if type(attributes) is dict else {}


def defined(kind: type, name: str) -> Any:
    """An attribute as a class or one of its bases defines it, or None."""
    for base in _mro_of(kind):
        if name in (names := _names_of(base)):
            return names[name]
    return None
