"""Has a rank's stacks written even when native code holds the GIL, and none of our threads can run.

A thread waits in C, without the GIL. Each tick puts its dump off, so it comes only if ticks stop.
"""

import contextlib
import faulthandler
import os
from pathlib import Path

from stepwatch.record.native.core import core
from stepwatch.record.native.signals import signals
from stepwatch.record.threads import start_thread
from stepwatch.system.errors import may_pass
from stepwatch.system.unpatched import getpid

_MOST_HEADER = 64  # bytes. A file that is larger holds a dump
_BINARY = getattr(os, "O_BINARY", 0)


class FrozenStackDumper:
    """Keeps a file open for `faulthandler` to dump stacks into, and removes it if none came."""

    def __init__(self) -> None:
        self._file: tuple[Path, int, int] | None = None  # with its descriptor and inode
        self._is_off = False
        self._process = getpid()

    def postpone(self, seconds: float) -> None:
        signals.put_off_dump(int(seconds))

    def prepare(self, path: Path, header: bytes) -> None:
        """Open the file if need be, and leave only the header in it."""
        try:
            if not self._is_off:
                self._empty(self._file or self._open(path), header)
        except OSError as error:
            if not may_pass(error):
                self._is_off = True
        if self._is_off:  # perhaps meanwhile
            self.close()

    def _open(self, path: Path) -> tuple[Path, int, int]:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | _BINARY, 0o666)
        file = self._file = path, descriptor, os.fstat(descriptor).st_ino
        if watch := signals.borrow_dump(lambda number: faulthandler.register(number, descriptor)):
            start_thread(
                lambda: core.idle(signals.dump_when_frozen, (watch, descriptor)),
                "watching for hangs",
            )
        return file

    def _empty(self, file: tuple[Path, int, int], header: bytes) -> None:
        _, descriptor, inode = file
        if (status := os.fstat(descriptor)).st_ino != inode:
            raise OSError("the script has closed it")
        if status.st_size != len(header):  # it is new, or the process has gone on after all
            os.ftruncate(descriptor, 0)
            os.write(descriptor, header)

    def close(self) -> None:
        self._is_off = True
        file, self._file = self._file, None
        if not file:
            return
        signals.cancel_dump()
        with contextlib.suppress(OSError):
            if os.fstat(file[1]).st_ino == file[2]:
                os.close(file[1])
            # A signal can wake a frozen process, whose stacks should then stay.
            if self._process == getpid() and file[0].stat().st_size < _MOST_HEADER:
                file[0].unlink()
