"""Runs code once the script has imported a module, without importing it."""

import _thread
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]

_waiting: dict[str, list[Callback]] = {}


def when_imported(name: str, callback: Callback) -> Callable[[], None]:
    """Call back once the module is imported, or now if it is. Return how to cancel the wait."""
    module = sys.modules.get(name)
    if module:
        callback(module)
    else:
        _waiting.setdefault(name, []).append(callback)

    def cancel() -> None:
        if callback in _waiting.get(name, ()):
            _waiting[name].remove(callback)

    return cancel


class _NotifyingLoader:
    """Stands in for a module's loader, and calls back once that has run the module."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_loader"], name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        name = module.__spec__.name
        self._loader.exec_module(module)
        for callback in _waiting.pop(name, ()):
            callback(sys.modules.get(name, module))


class _Finder:
    """The import hook, which gives each module that is waited for a `_NotifyingLoader`."""

    def __init__(self) -> None:
        self._searching: set[tuple[int, str]] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _waiting.get(name):
            return None
        search = (_thread.get_ident(), name)
        if search in self._searching:
            return None
        from importlib.util import find_spec  # which `import stepwatch` does without

        # Asking the import system again lets other import hooks see the module too.
        self._searching.add(search)
        try:
            spec = find_spec(name)
        finally:
            self._searching.discard(search)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec.loader)  # type: ignore[assignment]
        return spec


# A new list, since another thread may be in the middle of the old one.
sys.meta_path = [_Finder(), *sys.meta_path]
