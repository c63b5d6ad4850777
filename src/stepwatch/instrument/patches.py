"""Changes to other people's code, each with the way to undo it."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stepwatch.instrument import versions
from stepwatch.instrument.import_hooks import when_imported
from stepwatch.record import faults
from stepwatch.record.native.uncompiled import uncompiled_wrapper

AnyFunction = Callable[..., Any]
Wrap = Callable[[Any], Any]  # from an attribute to what takes its place


class Patches:
    """A set of changes that are undone together, the latest first."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def undo(self) -> None:
        while self._undo:
            with faults.contained("a hook"):
                self._undo.pop()()

    def after_import(self, name: str, install: Callable[["Patches", ModuleType], None]) -> None:
        """Call `install` once the script has imported that module, if its version is supported."""

        def install_safely(module: ModuleType) -> None:
            with faults.contained(f"the hook for {name} ({install.__name__.strip('_')})"):
                if versions.may_hook(name):
                    install(self, module)

        self.on_undo(when_imported(name, install_safely))

    def wrap(self, owner: object, name: str, wrap: Wrap) -> tuple[Any, Any]:
        """Replace an attribute with `wrap(attribute)`, and return the old and the new."""
        # A method's descriptor is not what getattr() gives, and has to go back as it was.
        original, was_own, stored = getattr(owner, name), name in vars(owner), vars(owner).get(name)
        wrapper = wrap(original)
        setattr(owner, name, wrapper)

        def restore() -> None:
            # If someone has since wrapped ours, theirs stays, and ours only passes calls on.
            if vars(owner).get(name) is not wrapper:
                return
            if was_own:
                setattr(owner, name, stored)
            else:
                delattr(owner, name)

        self.on_undo(restore)
        return original, wrapper

    def before(self, owner: object, name: str, hook: AnyFunction) -> tuple[Any, Any]:
        """Have `hook` called first, with the same arguments, at each call of a function."""

        def wrap(original: AnyFunction) -> AnyFunction:
            @functools.wraps(original)
            @uncompiled_wrapper
            def call(*args: Any, **kwargs: Any) -> Any:
                hook(*args, **kwargs)
                try:
                    return original(*args, **kwargs)
                except BaseException as error:
                    faults.hide_this_frame(error)
                    raise

            return call

        return self.wrap(owner, name, wrap)

    def wrap_everywhere(self, module: ModuleType, name: str, wrap: Wrap) -> None:
        """As `wrap`, and also replace the copies that `from module import name` has made."""
        original, wrapper = self.wrap(module, name, wrap)
        _rebind(original.__name__, original, wrapper)
        self.on_undo(lambda: _rebind(original.__name__, wrapper, original))


def _rebind(name: str, old: object, new: object) -> None:
    for module_name, module in list(sys.modules.items()):
        # Not `vars()`, which would load a lazy module.
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            # Only the script is searched under every name: all modules would take too long.
            for alias in list(names) if module_name == "__main__" else (name,):
                if names.get(alias) is old:
                    names[alias] = new
