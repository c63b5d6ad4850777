"""Tells whether the paths that a command is given are run folders or traces."""

from collections.abc import Sequence
from pathlib import Path

from stepwatch.loading.folders import is_or_holds_a_run, local_run_folder
from stepwatch.system.errors import InputError


def run_folders(paths: Sequence[str], stage: str | None) -> list[Path]:
    """The paths as local run folders, or none if they are traces. A URL's run is downloaded."""
    runs = [path for path in paths if is_or_holds_a_run(path)]
    if not runs and stage is not None:
        raise InputError(f"--stage needs a run folder, and {paths[0]} is none. Leave it out")
    if runs and len(runs) < len(paths):
        raise InputError(f"{runs[0]} is a run, and is read alone. Leave out the other paths")
    return list(map(local_run_folder, runs))
