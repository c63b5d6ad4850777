"""Run at the start of every Python process under stepwatch, from a folder on PYTHONPATH.

It only waits for `import torch`, so that other processes pay next to nothing. It may run in any
version of Python 3, so annotations are quoted and nothing else of ours is imported.
"""

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


# The second imports the first, at which point it would be too late to wait for its end.
_TRIGGERS = ("torch", "safetensors.torch")


class StepwatchShim:
    def __init__(self) -> None:
        self.stepwatch_started_s = time.monotonic()
        self._has_fired = False

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        if name not in _TRIGGERS or self._has_fired or "stepwatch" in sys.modules:
            return None
        self._has_fired = True
        import importlib.util

        try:
            import stepwatch  # noqa: F401 (importing it joins the run)
        except Exception as error:
            sys.stderr.write(
                "stepwatch: warning: " + sys.executable + " is not recorded (" + str(error) + "). "
                "Install stepwatch in that environment. Training goes on.\n"
            )
            return None
        return importlib.util.find_spec(name)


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
