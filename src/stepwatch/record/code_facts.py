"""What a function's code says about it: whose it is, and what a given instruction calls."""

import dis
import functools
import os
import re
import sys
import sysconfig
from bisect import bisect_right
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from stepwatch.store.records import Function, storable
from stepwatch.store.samples import Trait

_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]")
_WRITTEN_BY_TORCH = re.compile(r"torchinductor|[/\\]torch[/\\].*\.py:")
_GENERATOR_FLAGS = 0x20 | 0x200
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_CALLS = ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX")
_MAX_CALL_LENGTH = 200  # instructions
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


def describe_function(code: CodeType, names: dict[str, Any]) -> Function:
    """`names` are its globals."""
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
    """Empty for the user's own code."""
    module = names.get("__name__")
    package = module.partition(".")[0] if isinstance(module, str) else ""
    if package in _NEVER_OWN:
        return package
    is_main = package in ("__main__", "__mp_main__")
    if file.startswith("<eval_with_key>") or _WRITTEN_BY_TORCH.search(file):
        return "torch"
    if file.startswith("<"):  # a notebook's cell or `python -c`; else frozen or generated code
        is_typed_in = is_main and (file != "<string>" or "__file__" not in names)
        return "" if is_typed_in else package or "python"
    if _INSTALLED.search(file):
        program = _main_package()
        package = (program if is_main else package) or "library"
        return "" if package == program and program not in _LAUNCHERS | _NEVER_OWN else package
    return (package or "python") if file.startswith(_standard_folder()) else ""


def _main_package() -> str:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return str(getattr(spec, "name", "")).partition(".")[0]


@functools.cache
def _standard_folder() -> str:
    return os.path.join(os.path.dirname(sysconfig.__file__), "").removesuffix(f"sysconfig{os.sep}")


def _package_of(value: object) -> str:
    """Runs none of the value's own code: a lazy module would load, and a proxy might connect."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        name = object.__getattribute__(value, "__dict__").get("__name__")
    elif kind in (FunctionType, BuiltinFunctionType, type):
        name = value.__module__
    else:  # of other objects, only an array says what its methods are
        name = kind.__module__ if type.__getattribute__(kind, "__name__") in _ARRAYS else None
    return name.partition(".")[0] if isinstance(name, str) else ""


def line_at(code: CodeType, offset: int) -> int:
    line = code.co_firstlineno
    for start, _, number in code.co_lines():
        if start > offset:
            break
        line = number or line
    return line


@functools.lru_cache(maxsize=16)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def forget_code() -> None:
    _instructions.cache_clear()


def callee_at(code: CodeType, offset: int, names: dict[str, Any]) -> str:
    """What native code a frame is in, as "package.method". Either part may be unknown.

    A stack shows no native frames, so `torch.mm(a, b)` and `np.sort(a)` look alike without this.
    """
    instructions = _instructions(code)
    at = bisect_right([each.offset for each in instructions], offset) - 1
    at += instructions[at].opname == "PRECALL"
    if instructions[at].opname not in _CALLS:
        return ""
    # Going back, the call's expression starts where the effects on the stack add up to its result.
    depth, start = 0, at + 1
    effects = []
    while depth < 1 and start > max(0, at - _MAX_CALL_LENGTH):
        start -= 1
        each = instructions[start]
        effects.append(dis.stack_effect(each.opcode, each.arg, jump=False))
        depth += effects[-1]
    if depth != 1:  # a branch, or one instruction that also loads something else
        last = instructions[at - 1]
        return storable(f".{last.argval}") if last.opname in _LOADS_ATTRIBUTE else ""
    expression = [each for each in instructions[start:at] if each.opname != "PUSH_NULL"]
    root, method = expression[0], ""
    package = _package_of(names.get(root.argval)) if root.opname in _LOADS_GLOBAL else ""
    # The last name that is loaded with no argument below it on the stack is the one called.
    depth = 0
    for each, effect in zip(instructions[start:at], reversed(effects), strict=False):
        depth += effect
        is_name = each is root and root.opname in _LOADS_GLOBAL
        if is_name or (each.opname in _LOADS_ATTRIBUTE and depth <= 2):
            method = each.argval
    return storable(f"{package}.{method}") if method else ""
