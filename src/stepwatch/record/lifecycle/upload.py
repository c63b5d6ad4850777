"""Copies a run to an fsspec URL while it is recorded into a local folder."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from stepwatch.record.threads import ThreadEvent, start_thread
from stepwatch.store.folder import is_launch_name
from stepwatch.store.remote import download, open_url
from stepwatch.system.locations import make_parent, shown, writable_folder
from stepwatch.system.unpatched import time

# Files go whole, so uploads get rarer as the run grows. A kill loses five minutes at most.
_LEAST_INTERVAL_S, _MOST_INTERVAL_S, _SHARE_OF_AGE = 5.0, 300.0, 1 / 10
_LAST_UPLOAD_S = 120.0  # the wait at the end, so that a dead store can't keep the job open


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
        self._is_over, self._has_ended = ThreadEvent(), ThreadEvent()
        self._error: Exception | None = None

    def start(self) -> None:
        """Start uploading, once the folder has been claimed."""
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
        """Upload for the last time, and return whether everything is there."""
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
            system, root = open_url(self._url)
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
