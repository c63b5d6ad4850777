"""Reads an exception and words it, without running any of the script's code."""

from collections.abc import Iterator
from typing import Any

from stepwatch.record.memory import references
from stepwatch.system.attributes import stored

_MOST_CAUSES = 8  # which may go round in a circle
_DEEPEST, _MOST_ITEMS = 4, 200  # of the containers among its arguments
_PLAIN = frozenset(map(id, (str, int, float, bytes, bool, type(None))))
_CONTAINERS = frozenset(map(id, (list, tuple, set, frozenset, dict)))
_HARMLESS = ("numpy", "pathlib")  # packages whose values print with no help from the script

_cause_of, _arguments_of, context_of, traceback_of, is_context_suppressed = (
    vars(BaseException)[name].__get__
    for name in ("__cause__", "args", "__context__", "__traceback__", "__suppress_context__")
)


def with_its_causes(error: BaseException) -> Iterator[BaseException]:
    """Those that it states or wraps. One that was only being handled may have been overcome."""
    waiting = [error]
    for _ in range(_MOST_CAUSES):
        if waiting:
            yield (error := waiting.pop(0))
            inner = (_cause_of(error), *_arguments_of(error))
            waiting += [each for each in inner if issubclass(type(each), BaseException)]


def text_of(error: BaseException) -> str:
    """As Python prints it; or its plain arguments, where that would call the script's code."""
    if _prints_by_itself(error, _DEEPEST):
        try:
            return str(error)
        except Exception:  # a library's exception that was given the wrong arguments
            pass
    return ", ".join(str(x) for x in _arguments_of(error) if _prints_by_itself(x, _DEEPEST))


def _prints_by_itself(value: Any, depth: int) -> bool:
    kind = type(value)
    if id(kind) in _PLAIN or references.package_of(kind) in _HARMLESS:
        return not (references.name_of(kind) == "ndarray" and value.dtype.hasobject)
    if issubclass(kind, BaseException):
        own = [each for each in references.bases_of(kind) if references.is_own_class(each)]
        if any({"__str__", "__repr__"} & references.names_in(each).keys() for each in own):
            return False
        is_builtin = references.package_of(kind) == "builtins" or own
        inner = [*_arguments_of(value), *(() if is_builtin else stored(value).values())]
    elif id(kind) in _CONTAINERS and len(value) <= _MOST_ITEMS:
        inner = [*value, *(value.values() if kind is dict else ())]
    else:
        return False
    return depth > 0 and all(_prints_by_itself(each, depth - 1) for each in inner)
