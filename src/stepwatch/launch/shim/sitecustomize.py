"""Run at the start of every Python process under stepwatch, from a folder on PYTHONPATH.

It waits for `import torch`, so that other processes pay next to nothing; and in the command's own
process it has the end told to the watcher. It may run in any version of Python 3, so annotations
are quoted and none of our Python modules is imported.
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
    """An import hook that has this process join the run once it imports torch."""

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
    """Loads torch, and then stepwatch.

    In that order, since a module of the script's that shadows one that we need may import torch.
    """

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


def _tell_the_watcher_of_the_end() -> None:
    """In the command's own process, have the exit status sent to the watcher.

    The command may never import torch, and so never get the hooks of exits.py.
    """
    pid, _, rest = os.environ.get("STEPWATCH_WATCHER", "").partition(":")
    if pid != str(os.getpid()):
        return
    socket_name, _, path = rest.partition(":")
    importing, name = sys.modules["_frozen_importlib_external"], "stepwatch.record.native._signals"
    spec, original = importing.spec_from_file_location(name, path), os._exit
    try:
        signals = spec.loader.create_module(spec)
    except ImportError:  # the watcher then finds out for itself
        return
    sys.modules.pop(name, None)
    below = sys.modules["_signal"]
    set_handler, watched = below.signal, (below.SIGINT, below.SIGTERM)

    def _exit(status: int) -> "Any":
        signals.report_exit(status)
        original(status)

    def signal(number: int, handler: "Any") -> "Any":
        previous = set_handler(number, handler)
        if number in watched:
            signals.watch(number, True)
        return previous

    def at_exit() -> None:
        if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
            signals.expect_interrupt()

    _exit.__module__, _exit.__qualname__ = "os", "_exit"  # where pickle is to find it
    signal.__doc__ = set_handler.__doc__
    os._exit, vars(below)["signal"] = _exit, signal
    atexit.register(at_exit)
    signals.report_to(socket_name)
    for number in watched:
        signals.watch(number, False)


def _run_the_users_own() -> None:
    """Import the `sitecustomize` that ours has hidden, if there is one."""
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
    _tell_the_watcher_of_the_end()
    sys.meta_path.insert(0, StepwatchShim())
    _run_the_users_own()
