"""Appends to one process's rank file."""

import os
import sys
from pathlib import Path

from stepwatch.store.folder import STOPPED_SUFFIX, rank_file_name
from stepwatch.store.frames import FILE_HEADER

_system = sys.modules[os.name]  # tests and gevent replace the copies of its functions in `os`
_APPEND = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)


class RankFile:
    """One process's file in the run folder, which is opened anew for each append.

    That notices a deleted folder, shows the data to other nodes on NFS, and leaves no descriptor
    that the script could close and reuse, or that a fork could inherit.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._token = os.urandom(4).hex()
        self._path: Path | None = None
        self._unwritten = bytearray(FILE_HEADER)

    def append(self, frames: bytes, rank: int) -> None:
        """Write frames. After an error, the next call goes on from where this one got to."""
        self._unwritten += frames
        path = self._folder / rank_file_name(rank, self._token)
        if self._path and path != self._path:
            self._path = self._path.rename(path)
        descriptor = _system.open(
            path, _APPEND | (0 if self._path else os.O_CREAT | os.O_EXCL), 0o666
        )
        self._path = path
        try:
            while self._unwritten:
                del self._unwritten[: _system.write(descriptor, self._unwritten)]
        finally:
            _system.close(descriptor)

    def mark_stopped(self) -> None:
        """Say that no more will be written, by renaming the file, which needs no free space."""
        if self._path:
            self._path.rename(self._path.with_suffix(STOPPED_SUFFIX))
