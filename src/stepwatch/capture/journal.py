"""Writes the run folder's records of windows, and the notes on them, from any thread."""

from collections.abc import Callable

from stepwatch.record import faults
from stepwatch.record.native.core import core
from stepwatch.store.records import Note, Record, Trigger, WindowRecord, storable

_MAX_NOTES = 64  # a handler that fails in each window may give a new message each time


class WindowJournal:
    """The log of what became of one recording's windows. Each note is written once."""

    def __init__(self, add: Callable[[Record], None]) -> None:
        self.add = add
        self._noted: set[str] = set()

    def note(self, text: str) -> None:
        if text not in self._noted and len(self._noted) < _MAX_NOTES:
            self._noted.add(text)
            self.add(Note(storable(text)))

    def warn(self, text: str) -> None:
        if len(self._noted) < _MAX_NOTES:
            faults.warn(text)
        self.note(text[0].upper() + text[1:])

    def mark_open(self, since_ns: int) -> None:
        """Log a window's start, so that its steps are known to be slowed even after a kill."""
        self.add(WindowRecord("open", "schedule", since_ns, None))

    def missed(self, trigger: Trigger, count: int, since_ns: int | None) -> None:
        until_ns = None if since_ns is None else core.now_ns()
        self.add(WindowRecord("missed", trigger, since_ns, until_ns, count=count))
