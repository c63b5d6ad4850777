"""Keeps one recording's `.prof` files up to date."""

import os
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
        self._unsaved: dict[str, bytes] = {}

    @property
    def is_unsaved(self) -> bool:
        return bool(self._unsaved)

    def add(self, span: str, counts: CallCounts) -> None:
        self._counts.setdefault(span, CallCounts(span)).add(counts)
        self._changed.add(span)

    def prepare(self, rank: int) -> list[FunctionProfile]:
        """For `save`. Return a record for each file that will be new."""
        changed, self._changed = sorted(self._changed), set()
        new = [span for span in changed if span not in self._names]
        self._names |= {x: profile_file_name(x, rank, os.urandom(4).hex()) for x in new}
        for span in changed:
            self._unsaved[self._names[span]] = self._counts[span].as_prof()
        return [FunctionProfile(span, self._names[span]) for span in new]

    def save(self, *, final: bool) -> None:
        """From any thread."""
        for name in list(self._unsaved):
            draft = (self._folder / name).with_suffix(".draft")
            content = self._unsaved.pop(name)
            try:
                draft.write_bytes(content)
                draft.replace(self._folder / name)
            except OSError as error:
                if faults.may_pass(error) and not final:
                    self._unsaved.setdefault(name, content)
                    continue
                faults.warn(f"can't save function profiles in {self._folder}: {error.strerror}.")
