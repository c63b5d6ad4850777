"""The environment variables that switch stepwatch off, or have child processes join a run."""

import os
from collections.abc import Mapping

RUNS_VARIABLE = "STEPWATCH_RUNS"
WATCHER_VARIABLE = "STEPWATCH_WATCHER"  # which the shim reads
SHIM_FOLDER = os.path.normpath(os.path.join(__file__, "..", "..", "..", "launch", "shim"))

_SEPARATOR = "\x1f"  # the unit separator, since paths can hold os.pathsep


def is_disabled() -> bool:
    return os.environ.get("STEPWATCH_DISABLE", "").lower() not in ("", "0", "false", "no")


def inherited_launch_files() -> list[str]:
    return [path for path in os.environ.get(RUNS_VARIABLE, "").split(_SEPARATOR) if path]


def joining(launch_files: list[str], environment: Mapping[str, str]) -> dict[str, str]:
    """The variables to set in `environment`, for its processes to record into these runs."""
    paths = environment.get("PYTHONPATH", "")
    if SHIM_FOLDER not in paths.split(os.pathsep):
        paths = SHIM_FOLDER + os.pathsep + paths if paths else SHIM_FOLDER
    return {RUNS_VARIABLE: _SEPARATOR.join(launch_files), "PYTHONPATH": paths}


def watched_by(pid: int, socket_name: str, signals_module: str) -> dict[str, str]:
    """The variable by which the process with that id tells a watcher of its end."""
    return {WATCHER_VARIABLE: f"{pid}:{socket_name}:{signals_module}"}


class ChildEnvironment:
    """Keeps this process's own variables in line with the runs that it records."""

    def __init__(self) -> None:
        self._had_path = "PYTHONPATH" in os.environ
        self._had_shim = SHIM_FOLDER in os.environ.get("PYTHONPATH", "").split(os.pathsep)

    def update(self, launch_files: list[str]) -> None:
        if launch_files:
            os.environ.update(joining(launch_files, os.environ))
            return
        os.environ.pop(RUNS_VARIABLE, None)
        if not self._had_shim and "PYTHONPATH" in os.environ:
            # The script may have added to it in the meantime.
            paths = [
                path for path in os.environ["PYTHONPATH"].split(os.pathsep) if path != SHIM_FOLDER
            ]
            if paths or self._had_path:
                os.environ["PYTHONPATH"] = os.pathsep.join(paths)
            else:
                del os.environ["PYTHONPATH"]
