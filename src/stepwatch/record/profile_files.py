"""Keeps one recording's `.prof` files up to date."""

import os
from collections.abc import Iterator
from pathlib import Path

from stepwatch.record import faults
from stepwatch.record.call_counts import CallCounts
from stepwatch.store.folder import profile_file_name
from stepwatch.store.records import FunctionProfile


class ProfileFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._counts: dict[str, CallCounts] = {}
        self._changed: set[str] = set()
        self._names: dict[str, str] = {}

    @property
    def has_changed(self) -> bool:
        return bool(self._changed)

    def add(self, span: str, counts: CallCounts) -> None:
        self._counts.setdefault(span, CallCounts(span)).add(counts)
        self._changed.add(span)

    def write(self, rank: int) -> Iterator[FunctionProfile]:
        """Yield a record for each file that is new."""
        changed, self._changed = self._changed, set()
        for span in sorted(changed):
            name = self._names.get(span) or profile_file_name(span, rank, os.urandom(4).hex())
            draft = (self._folder / name).with_suffix(".draft")
            try:
                draft.write_bytes(self._counts[span].as_prof())
                draft.replace(self._folder / name)
            except OSError as error:
                faults.warn(f"can't save function profiles in {self._folder}: {error.strerror}.")
                continue
            if span not in self._names:
                self._names[span] = name
                yield FunctionProfile(span, name)
