"""A run folder at an fsspec URL, which is downloaded to be read."""

import atexit
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepwatch.store.folder import is_launch_name, is_rank_name
from stepwatch.system.errors import InputError
from stepwatch.system.locations import file_system, shown


def open_url(url: str) -> tuple[Any, str]:
    """A URL's file system, with no listing cached, and its path there."""
    system, path = file_system(url)
    system.invalidate_cache()
    return system, path.rstrip("/")


def _names_in(system: Any, path: str) -> list[str]:
    return [each.removeprefix(path).lstrip("/") for each in system.find(path, maxdepth=2)]


def holds_run_at(url: str) -> bool:
    try:
        return any(is_launch_name(x) or is_rank_name(x) for x in _names_in(*open_url(url)))
    except Exception:  # which reading it as traces will explain
        return False


def download(url: str, is_wanted: Callable[[str], bool] = lambda name: True) -> Path:
    """Copy a run into a local folder, which is removed when this process ends."""
    folder = Path(tempfile.mkdtemp(prefix="stepwatch-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    try:
        system, path = open_url(url)
        for name in filter(is_wanted, _names_in(system, path)):
            if ".." not in Path(name).parts:
                (folder / name).parent.mkdir(exist_ok=True)
                system.get_file(f"{path}/{name}", str(folder / name))
    except Exception as error:  # each remote file system has errors of its own
        raise InputError(f"can't read {shown(url)}: {type(error).__name__}") from None
    return folder
