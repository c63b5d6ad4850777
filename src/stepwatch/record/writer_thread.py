"""Touches the run folder from a thread of its own, so that a slow disk delays nothing else."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from stepwatch.record import faults
from stepwatch.record.threads import Mailbox, ThreadEvent, sleep, start_thread
from stepwatch.store import frames
from stepwatch.store.records import Record
from stepwatch.store.writer import RankFile
from stepwatch.system.errors import may_pass

# Frames and rank, a chore's name, a waiter, or the end.
_Item = tuple[bytes, int] | str | ThreadEvent | None

_MAX_BACKLOG_BYTES = 16 << 20  # so that a stalled disk can't make memory grow
_TIMEOUT_S = 5.0  # the wait for a write, so that a stalled disk can't hold up the exit
_RETRY_S = 0.5  # after an error that may pass, such as a lack of file descriptors


class WriterThread:
    """The thread that appends a recording's frames to its file, and does its other file work."""

    def __init__(
        self, folder: Path, is_wanted: Callable[[], bool], warns: Callable[[], bool]
    ) -> None:
        self._folder = folder
        self._file = RankFile(folder)
        self._is_wanted = is_wanted
        self._warns = warns
        self._queue = Mailbox[_Item]()
        self._queued_bytes = self._written_bytes = 0
        self._chores: dict[str, Callable[[], None]] = {}
        self._has_thread = False
        self.is_open = True

    def send(self, records: list[Record], rank: int) -> None:
        if not (records and self.is_open):
            return
        if self._queued_bytes - self._written_bytes > _MAX_BACKLOG_BYTES:
            self._give_up("the file system is not keeping up")
            return
        encoded = b"".join(map(frames.encode, records))
        self._queued_bytes += len(encoded)
        self._put((encoded, rank))

    def do(self, name: str, chore: Callable[[], None]) -> None:
        """Queue a chore after all that was sent, in place of any of that name that still waits."""
        self._chores[name] = chore
        self._put(name)

    def wait(self) -> bool:
        """Return whether all that was sent has been written in time."""
        written = ThreadEvent()
        self._queue.put(written)
        return not self._has_thread or written.wait(_TIMEOUT_S)

    def close(self) -> None:
        if not self.wait():
            self._give_up("the file system is not answering")
        self._queue.put(None)

    def _die(self) -> None:
        self.is_open = self._has_thread = False

    def _put(self, item: _Item) -> None:
        self._has_thread = self._has_thread or start_thread(self._drain, "recording", self._die)
        if self._has_thread:
            self._queue.put(item)
        else:
            self._handle(item)

    def _drain(self) -> None:
        while item := self._queue.get():
            self._handle(item)

    def _handle(self, item: _Item) -> None:
        if isinstance(item, ThreadEvent):
            item.set()
        elif isinstance(item, tuple):
            self._write(*item)
        elif item and (chore := self._chores.pop(item, None)):
            with faults.contained(item):
                if self.is_open:
                    chore()

    def _write(self, encoded: bytes, rank: int) -> None:
        try:
            if not self._is_wanted():
                self.is_open = False
            if self.is_open:
                self._append(encoded, rank)
        except FileNotFoundError:
            self._give_up("it has been deleted")
        except Exception as error:
            self._give_up(getattr(error, "strerror", None) or repr(error))
            with contextlib.suppress(OSError):
                self._file.mark_stopped()
        self._written_bytes += len(encoded)

    def _append(self, encoded: bytes, rank: int) -> None:
        """Append, and retry until the backlog or the process's end makes us give up."""
        while self.is_open:
            try:
                self._file.append(encoded, rank)
                return
            except (OSError, MemoryError) as error:
                if (isinstance(error, OSError) and not may_pass(error)) or not self._has_thread:
                    raise
            encoded = b""
            sleep(_RETRY_S)

    def _give_up(self, cause: str) -> None:
        was_open, self.is_open = self.is_open, False
        if was_open and self._warns():
            faults.warn(
                f"can't write to {self._folder}: {cause}. Recording has stopped; training goes on."
            )
