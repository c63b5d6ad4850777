"""A run folder at an fsspec URL. It is recorded locally and uploaded, and downloaded to be read."""

import atexit
import contextlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepwatch._errors import InputError
from stepwatch.record.threads import Flag, start_thread
from stepwatch.record.unpatched import time
from stepwatch.store.folder import is_launch_name, is_rank_name
from stepwatch.traces.locations import make_parent, shown, writable_folder

_LEAST_INTERVAL_S, _MOST_INTERVAL_S, _SHARE_OF_AGE = 5.0, 300.0, 1 / 10
_LAST_UPLOAD_S = 120.0


def _open(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    system, path = url_to_fs(url)
    system.invalidate_cache()
    return system, path.rstrip("/")


def _names_in(system: Any, path: str) -> list[str]:
    return [each.removeprefix(path).lstrip("/") for each in system.find(path, maxdepth=2)]


def holds_run_at(url: str) -> bool:
    try:
        return any(is_launch_name(x) or is_rank_name(x) for x in _names_in(*_open(url)))
    except Exception:  # which reading it as traces will explain
        return False


def download(url: str, is_wanted: Callable[[str], bool] = lambda name: True) -> Path:
    """Into a folder that is removed when this process ends."""
    folder = Path(tempfile.mkdtemp(prefix="stepwatch-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    try:
        system, path = _open(url)
        for name in filter(is_wanted, _names_in(system, path)):
            if ".." not in Path(name).parts:
                (folder / name).parent.mkdir(exist_ok=True)
                system.get_file(f"{path}/{name}", str(folder / name))
    except Exception as error:  # each remote file system has errors of its own
        raise InputError(f"can't read {shown(url)}: {type(error).__name__}") from None
    return folder


class Upload:
    """Copies a folder's new and changed files. Objects can't be appended to, so each goes whole."""

    def __init__(self, url: str, warn: Callable[[str], None]) -> None:
        """Raises ValueError if nothing can be written there."""
        self._url, self.shown, self._warn = writable_folder(url), shown(url), warn
        # With the launches that are there already, so that claiming it goes by them.
        self.folder = Path(tempfile.mkdtemp(prefix="stepwatch-"))
        for path in (there := download(url, is_launch_name)).iterdir():
            path.rename(self.folder / path.name)
        there.rmdir()
        self._others = list(self.folder.iterdir())
        self._sent: dict[Path, tuple[int, int] | None] = {}
        self._is_over, self._has_ended = Flag(), Flag()
        self._error: Exception | None = None

    def start(self) -> None:
        """Once the folder has been claimed."""
        for path in self._others:
            path.unlink()
        start_thread(self._run, "uploading", self._die)

    def _run(self) -> None:
        started = time.monotonic()
        is_last = False
        while not is_last:
            interval_s = (time.monotonic() - started) * _SHARE_OF_AGE
            is_last = self._is_over.wait(min(max(interval_s, _LEAST_INTERVAL_S), _MOST_INTERVAL_S))
            self._send()
        self._has_ended.set()

    def _die(self) -> None:
        self._error = RuntimeError()
        self._has_ended.set()

    def finish(self) -> bool:
        """Return whether all has been uploaded."""
        self._is_over.set()
        if self._has_ended.wait(_LAST_UPLOAD_S) and not self._error:
            return True
        cause = type(self._error).__name__ if self._error else "it is not answering"
        self._warn(f"can't upload to {self.shown} ({cause}). The run is kept in {self.folder}.")
        return False

    def _send(self) -> None:
        self._error = None
        paths = [*self.folder.glob("*"), *self.folder.glob("windows/*")]
        now = {path: _version(path) for path in paths if not path.name.endswith(".draft")}
        try:
            system, root = _open(self._url)
            for path in sorted(
                now.keys() | self._sent.keys(), key=lambda x: is_launch_name(x.name)
            ):
                if now.get(path) == self._sent.get(path):
                    continue
                target = f"{root}/{path.relative_to(self.folder).as_posix()}"
                with contextlib.suppress(FileNotFoundError):  # renamed or replaced meanwhile
                    if now.get(path):
                        make_parent(system, target)
                        system.put_file(str(path), target)
                    else:
                        system.rm_file(target)
                    self._sent[path] = now.get(path)
        except Exception as error:  # tried again next time
            self._error = error


def _version(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = path.stat()
        return (status.st_size, status.st_mtime_ns) if status.st_size and path.is_file() else None
    return None
