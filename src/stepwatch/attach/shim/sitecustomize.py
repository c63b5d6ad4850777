"""Run at the start of every Python process under stepwatch, from a folder on PYTHONPATH.

It only waits for `import torch`, so that other processes pay next to nothing. It may run in any
version of Python 3, so annotations are quoted and nothing else of ours is imported.
"""

import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any


# The second imports the first, and is itself only half there at that point.
_TRIGGERS = ("torch", "safetensors.torch")


class StepwatchShim:
    def __init__(self) -> None:
        self.stepwatch_started_s = time.monotonic()
        # Registered before any handler of the script's, and so called after them.
        self.stepwatch_at_exit: list[Callable[[], None]] = []
        atexit.register(lambda: [each() for each in self.stepwatch_at_exit[:]])
        self.is_waiting = True

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        if name not in _TRIGGERS or not self.is_waiting or "stepwatch" in sys.modules:
            return None
        import importlib.util

        self.is_waiting = False
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_waiting = True
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _JoiningLoader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _JoiningLoader:
    """Joins afterwards: a module of the script's that shadows one we need may import torch."""

    def __init__(self, loader: "Any", shim: StepwatchShim) -> None:
        self._loader, self._shim = loader, shim

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.__dict__["_loader"], name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._shim.is_waiting = False
        try:
            self._loader.exec_module(module)
        finally:
            self._shim.is_waiting = True
        try:
            import stepwatch  # noqa: F401 (importing it joins the run)
        except Exception as error:
            self._shim.is_waiting = False
            sys.stderr.write(
                "stepwatch: warning: " + sys.executable + " is not recorded (" + str(error) + "). "
                "Install stepwatch in that environment. Training goes on.\n"
            )


def _run_the_users_own() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if getattr(error, "name", None) != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, StepwatchShim())
    _run_the_users_own()
