"""What the run folder is told about windows. Any thread may write to it."""

from collections.abc import Callable

from stepwatch.record import faults
from stepwatch.record.native.core import core
from stepwatch.store.records import Note, Record, Trigger, WindowRecord, storable

_MAX_NOTES = 64


class WindowJournal:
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
        """So that its steps are known to be slowed, even if the process is killed."""
        self.add(WindowRecord("open", "schedule", since_ns, None))

    def missed(self, trigger: Trigger, count: int, since_ns: int | None) -> None:
        until_ns = None if since_ns is None else core.now_ns()
        self.add(WindowRecord("missed", trigger, since_ns, until_ns, count=count))
