"""Has a rank's stacks written even when native code holds the GIL, and none of our threads can run.

faulthandler's timer needs no GIL. Each tick puts it off, so it fires only if the ticks stop.
"""

import contextlib
import faulthandler
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

_dump_later, _cancel = faulthandler.dump_traceback_later, faulthandler.cancel_dump_traceback_later
_MOST_HEADER = 64  # bytes
_BINARY = getattr(os, "O_BINARY", 0)


class LastResort:
    def __init__(self) -> None:
        self._file: tuple[Path, int, int] | None = None  # with its descriptor and inode
        self._lock = threading.RLock()
        self._is_armed = self._is_off = False
        self._process, self._seconds = os.getpid(), 0.0

    def put_off(self, seconds: float) -> None:
        with self._lock:
            self._seconds = seconds
            self._disarm()
            try:
                if self._file and not self._is_off:
                    _dump_later(seconds, file=self._file[1])
                    self._is_armed = True
            except (OSError, RuntimeError):
                self._is_off = True

    def prepare(self, path: Path, header: bytes) -> None:
        """Leaves only the header in the file. Not under the lock, which a fork waits for."""
        is_new = not self._file
        try:
            if not self._is_off:
                self._empty(path, header)
        except OSError:
            self._is_off = True
        if is_new or self._is_off:
            self.put_off(self._seconds)

    def _empty(self, path: Path, header: bytes) -> None:
        if not (file := self._file):
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | _BINARY, 0o666)
            file = self._file = path, descriptor, os.fstat(descriptor).st_ino
        _, descriptor, inode = file
        if (status := os.fstat(descriptor)).st_ino != inode:
            raise OSError("the script has closed it")
        if status.st_size != len(header):  # it is new, or the process has gone on after all
            os.ftruncate(descriptor, 0)
            os.write(descriptor, header)
        if self._is_off:  # meanwhile
            self.close()

    def close(self) -> None:
        with self._lock:
            self._is_off = True
            self._disarm()
            file, self._file = self._file, None
            with contextlib.suppress(OSError):
                if file and os.fstat(file[1]).st_ino == file[2]:
                    os.close(file[1])
                # A signal can wake a frozen process, whose stacks should then stay.
                if file and self._process == os.getpid() and file[0].stat().st_size < _MOST_HEADER:
                    file[0].unlink()

    # A fork has no timer's thread, and would wait for it at its exit.

    def before_fork(self) -> None:
        self._lock.acquire()
        self._disarm()

    def after_fork(self) -> None:
        if self._process != os.getpid():
            self._lock = threading.RLock()
            return
        with contextlib.suppress(RuntimeError):  # recording began during the fork
            self._lock.release()

    def _disarm(self) -> None:
        if self._is_armed:
            self._is_armed = False
            _cancel()


def giving_way(current: Callable[[], LastResort]) -> Callable[[Any], Any]:
    """There is one such timer in a process, and the script's comes first."""

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> None:
            current().close()
            original(*args, **kwargs)

        return call

    return wrap
