"""Adds up cProfile's snapshots by span, and saves each span's as a .prof file."""

import marshal
import os
from pathlib import Path
from typing import Any

from stepwatch.record import faults
from stepwatch.store.folder import profile_file_name
from stepwatch.store.records import FunctionProfile
from stepwatch.system.errors import may_pass
from stepwatch.system.package import PACKAGE_FOLDER

_Key = tuple[str, int, str]  # file, line and name, as pstats has them


class CallCounts:
    """One span's calls and times by function and caller, without those of our own code."""

    def __init__(self, span: str) -> None:
        self._root: _Key = ("~", 0, f"<span {span}>")
        # By callee and caller, or None for all callers: calls, recursive calls, own and total time.
        self._totals: dict[tuple[_Key, _Key | None], list[float]] = {}

    def add_call(self, before: list[Any], after: list[Any], elapsed_s: float) -> None:
        # What ran in the block itself is no function's own time to cProfile.
        in_functions_s = self._add(after, 1) + self._add(before, -1)
        self._count((self._root, None), [1, 0, max(0.0, elapsed_s - in_functions_s), elapsed_s])

    def add(self, other: "CallCounts") -> None:
        for key, figures in other._totals.items():
            self._count(key, figures)

    def as_prof(self) -> bytes:
        """The totals in the format that `pstats` and snakeviz read."""
        callers: dict[_Key, dict[_Key, tuple[float, ...]]] = {}
        for (callee, caller), (calls, recursive, own_s, total_s) in self._totals.items():
            if caller and calls > 0:
                callers.setdefault(callee, {})[caller] = calls, calls - recursive, own_s, total_s
        return marshal.dumps(
            {
                callee: (calls - recursive, calls, own_s, total_s, callers.get(callee, {}))
                for (callee, caller), (calls, recursive, own_s, total_s) in self._totals.items()
                if not caller and calls > 0
            }
        )

    def _add(self, snapshot: list[Any], sign: int) -> float:
        for entry in snapshot:
            key = _key(entry.code)
            is_ours = _is_ours(key)
            if not is_ours:
                self._count((key, None), _figures(entry, sign))
            for call in entry.calls or ():
                callee = _key(call.code)
                if not is_ours and not _is_ours(callee):
                    self._count((callee, key), _figures(call, sign))
                elif is_ours and callee[0] == "~" and not _is_ours(callee):
                    self._count((callee, None), _figures(call, -sign))
        return sign * float(sum(entry.inlinetime for entry in snapshot))

    def _count(self, key: tuple[_Key, _Key | None], figures: list[float]) -> None:
        known = self._totals.get(key)
        self._totals[key] = (
            [a + b for a, b in zip(known, figures, strict=True)] if known else figures
        )


def _key(code: Any) -> _Key:
    if isinstance(code, str):
        return "~", 0, code
    return code.co_filename, code.co_firstlineno, code.co_name


def _is_ours(key: _Key) -> bool:
    file, _, name = key
    marks = ("_lsprof", "stepwatch.record", "sys.monitoring", "ProfiledSpan.", "SpanBase")
    return file.startswith(PACKAGE_FOLDER) or (file == "~" and any(mark in name for mark in marks))


def _figures(entry: Any, sign: int) -> list[float]:
    figures = entry.callcount, entry.reccallcount, entry.inlinetime, entry.totaltime
    return [sign * figure for figure in figures]


class ProfileFiles:
    """One recording's .prof files, which are replaced as their totals grow."""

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
        """Encode the profiles that have changed, and return a record for each new file."""
        changed, self._changed = sorted(self._changed), set()
        new = [span for span in changed if span not in self._names]
        self._names |= {x: profile_file_name(x, rank, os.urandom(4).hex()) for x in new}
        for span in changed:
            self._unsaved[self._names[span]] = self._counts[span].as_prof()
        return [FunctionProfile(span, self._names[span]) for span in new]

    def save(self, *, final: bool) -> None:
        """Write what `prepare` has encoded. Any thread may call this."""
        for name in list(self._unsaved):
            draft = (self._folder / name).with_suffix(".draft")
            content = self._unsaved.pop(name)
            try:
                draft.write_bytes(content)
                draft.replace(self._folder / name)
            except OSError as error:
                if may_pass(error) and not final:
                    self._unsaved.setdefault(name, content)
                    continue
                faults.warn(f"can't save function profiles in {self._folder}: {error.strerror}.")
