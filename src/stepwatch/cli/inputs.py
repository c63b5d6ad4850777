"""Tells whether the paths that a command is given are run folders or traces."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from stepwatch.api.run import load
from stepwatch.store.folder import holds_run, runs_in
from stepwatch.store.remote import holds_run_at
from stepwatch.system.errors import InputError
from stepwatch.system.locations import is_url


def run_folders(paths: Sequence[str], stage: str | None) -> list[Path]:
    """The paths as local run folders, or none if they are traces. A URL's run is downloaded."""
    runs = [path for path in paths if _is_or_holds_a_run(path)]
    if not runs and stage is not None:
        raise InputError(f"--stage needs a run folder, and {paths[0]} is none. Leave it out")
    if runs and len(runs) < len(paths):
        raise InputError(f"{runs[0]} is a run, and is read alone. Leave out the other paths")
    return load(*runs)._folders if runs else []


def _is_or_holds_a_run(path: str) -> bool:
    if is_url(path):
        return not re.search(r"[*?]|\.(json|gz)$|^https?:", path) and holds_run_at(path)
    folder = Path(os.path.expanduser(path))
    try:
        return folder.is_dir() and (holds_run(folder) or bool(runs_in(folder)))
    except OSError:  # which reading it as traces will explain
        return False
