"""From the paths or URLs that a user gives to local run folders, unless they name traces."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from stepwatch.store.folder import holds_run, runs_in
from stepwatch.store.reader import check_run
from stepwatch.system.errors import InputError
from stepwatch.system.locations import is_url, shown

_URL_OF_TRACES = re.compile(r"[*?]|\.(json|gz)$|^https?:")


def local_run_folder(location: str | os.PathLike[str]) -> Path:
    """The absolute folder of a run, which is downloaded if it is at a URL."""
    if not (isinstance(location, str) and is_url(location)):
        return check_run(location).absolute()
    from stepwatch.store import remote  # which loads tempfile and shutil

    if not remote.holds_run_at(location):
        raise InputError(f"{shown(location)} is not a stepwatch run, or can't be reached")
    return remote.download(location)


def _is_or_holds_a_run(path: str) -> bool:
    """Whether a path or URL is to be read as a run, and not as traces."""
    if is_url(path):
        from stepwatch.store import remote  # as above

        return not _URL_OF_TRACES.search(path) and remote.holds_run_at(path)
    folder = Path(os.path.expanduser(path))
    try:
        return folder.is_dir() and (holds_run(folder) or bool(runs_in(folder)))
    except OSError:  # which reading it as traces will explain
        return False


def run_folders(paths: Sequence[str], stage: str | None) -> list[Path]:
    """The paths as local run folders, or none if they are traces. A URL's run is downloaded."""
    runs = [path for path in paths if _is_or_holds_a_run(path)]
    if not runs and stage is not None:
        raise InputError(f"--stage needs a run folder, and {paths[0]} is none. Leave it out")
    if runs and len(runs) < len(paths):
        raise InputError(f"{runs[0]} is a run, and is read alone. Leave out the other paths")
    return list(map(local_run_folder, runs))
