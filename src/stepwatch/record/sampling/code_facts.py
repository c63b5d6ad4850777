"""What a function's code says about it: whose it is, and what a given instruction calls."""

import functools
import os
import re
import sys
import sysconfig
from bisect import bisect_right
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from stepwatch.record.sampling.bytecode import operation_at
from stepwatch.store.records import Function, storable
from stepwatch.store.samples import Trait

_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]")
_WRITTEN_BY_TORCH = re.compile(r"torchinductor|[/\\]torch[/\\].*\.py:")
_GENERATOR_FLAGS = 0x20 | 0x200  # CO_GENERATOR and CO_ASYNC_GENERATOR
_MAX_REMEMBERED = 256  # files and line tables, so that generated code can't make memory grow
# Even as editable installs, these are not the user's own code.
_NEVER_OWN = frozenset(
    {"torch", "stepwatch", "lightning", "pytorch_lightning", "transformers", "accelerate"}
)
# Programs that run the user's code. Any other installed package run by `-m` is the user's own.
_LAUNCHERS = frozenset(
    {"ipykernel_launcher", "ipykernel", "IPython", "pytest", "coverage", "debugpy", "ray"}
)
_NO_GRAD = frozenset({"no_grad", "inference_mode"})
_WRITERS = frozenset({"dump", "dumps", "save", "savez", "savez_compressed", "write", "write_bytes"})
_TORCH_ALIASES = ("torch", "nn", "F", "th", "Tensor")
_ARRAYS = ("Tensor", "Parameter", "ndarray", "ufunc", "_ArrayFunctionDispatcher")
_name_of_class = vars(type)["__name__"].__get__  # past any property of a metaclass
_names_of_module = vars(ModuleType)["__dict__"].__get__
_module_of_class = vars(type)["__module__"].__get__

# By line table and not by code, which is slow to hash and must not be kept alive.
_lines: dict[tuple[bytes, int], tuple[tuple[int, ...], ...]] = {}


def describe_function(code: CodeType, names: dict[str, Any]) -> Function:
    """The stored description of a function, from its code and its globals, `names`."""
    package = package_of_file(code.co_filename, names)
    named = set() if package else {_package_of(names.get(name)) for name in code.co_names}
    is_generator = code.co_flags & _GENERATOR_FLAGS and code.co_name != "<genexpr>"
    sees_torch = package == "torch" or (
        package not in sys.stdlib_module_names
        and any(_package_of(names.get(name)) == "torch" for name in _TORCH_ALIASES)
    )
    return Function(
        name=storable(code.co_name),
        qualified_name=storable(getattr(code, "co_qualname", code.co_name)),
        file=storable(code.co_filename),
        line=code.co_firstlineno,
        package=storable(package),
        traits=Trait.GENERATOR * bool(is_generator)
        | Trait.SEES_TORCH * sees_torch
        | Trait.NUMPY_ONLY * ("numpy" in named and "torch" not in named)
        | Trait.NO_GRAD * (not _NO_GRAD.isdisjoint(code.co_names))
        | Trait.SAVES_STATE
        * ("state_dict" in code.co_names and not _WRITERS.isdisjoint(code.co_names)),
    )


def package_of_file(file: str, names: dict[str, Any]) -> str:
    """The library that a file belongs to, or "" for the user's own code."""
    module = names.get("__name__")
    package = module.partition(".")[0] if isinstance(module, str) else ""
    if package in _NEVER_OWN:
        return package
    is_main = package in ("__main__", "__mp_main__")
    is_torchs, is_installed = _origin_of(file)
    if is_torchs:
        return "torch"
    if file.startswith("<"):  # a notebook's cell or `python -c`; else frozen or generated code
        is_typed_in = is_main and (file != "<string>" or "__file__" not in names)
        return "" if is_typed_in else package or "python"
    if is_installed:
        program = _main_package()
        package = (program if is_main else package) or "library"
        return "" if package == program and program not in _LAUNCHERS | _NEVER_OWN else package
    return (package or "python") if file.startswith(_standard_folder()) else ""


@functools.lru_cache(maxsize=_MAX_REMEMBERED)
def _origin_of(file: str) -> tuple[bool, bool]:
    """Whether torch wrote it, and whether it is installed."""
    is_torchs = file.startswith("<eval_with_key>") or _WRITTEN_BY_TORCH.search(file)
    return bool(is_torchs), bool(_INSTALLED.search(file))


def _main_package() -> str:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return str(getattr(spec, "name", "")).partition(".")[0]


@functools.cache
def _standard_folder() -> str:
    return os.path.join(os.path.dirname(sysconfig.__file__), "").removesuffix(f"sysconfig{os.sep}")


def _package_of(value: object) -> str:
    """The package that a global comes from, or "".

    None of the value's own code is run, since a lazy module would load and a proxy might connect.
    """
    if value is None:
        return ""
    kind = type(value)
    if issubclass(kind, ModuleType):
        name = _names_of_module(value).get("__name__")
    elif kind is FunctionType or kind is BuiltinFunctionType or kind is type:
        name = value.__module__
    else:  # of other objects, only an array says what its methods are
        name = _module_of_class(kind) if _name_of_class(kind) in _ARRAYS else None
    return name.partition(".")[0] if isinstance(name, str) else ""


def line_at(code: CodeType, offset: int) -> int:
    key = code.co_linetable, code.co_firstlineno
    if (table := _lines.get(key)) is None:
        if len(_lines) >= _MAX_REMEMBERED:
            _lines.clear()
        table = _lines[key] = tuple(zip(*code.co_lines(), strict=True))[::2] or ((), ())
    starts, numbers = table
    at = bisect_right(starts, offset) - 1
    while at >= 0 and not numbers[at]:  # the compiler's own instructions have no line
        at -= 1
    return numbers[at] if at >= 0 else code.co_firstlineno


def callee_at(code: CodeType, offset: int, names: dict[str, Any]) -> str:
    """What a frame is in, as "package.operation". Either part may be unknown.

    A stack shows no native frames, so `torch.mm(a, b)` and `np.sort(a)` look alike without this.
    """
    if not (operation := operation_at(code, offset)):
        return ""
    packages = {_package_of(names.get(root)) for root in operation.roots}
    # A tensor on either side makes an operator torch's.
    package = "torch" if "torch" in packages else packages.pop() if len(packages) == 1 else ""
    return storable(f"{package}.{operation.name}")
