"""Reads a run folder again and again, and each time only what has been added."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stepwatch.store.folder import rank_of_file, token_of_file
from stepwatch.store.reader import StoredProcess, read_on


@dataclass
class _Place:
    process: StoredProcess | None = None
    offset: int = 0
    seen: tuple[str, int] | None = None  # the file's name and size
    unread_bytes: int = 0
    is_forgotten: bool = False


class Follower:
    def __init__(self) -> None:
        self._places: dict[str, _Place] = {}  # by token, which a file keeps when it is renamed

    @property
    def processes(self) -> list[StoredProcess]:
        found = (each.process for each in self._places.values() if each.process)
        return sorted(found, key=lambda each: each.info.started_at)

    def read_new(self, files: list[Path]) -> Iterator[StoredProcess]:
        """Each process that has written more, by rank, as soon as that is read."""
        for path in sorted(files, key=rank_of_file):
            place = self._places.setdefault(token_of_file(path), _Place())
            try:
                seen = None if place.is_forgotten else (path.name, path.stat().st_size)
            except OSError:  # renamed just now
                continue
            if seen == place.seen or place.is_forgotten:
                if place.process:
                    place.process.unread_bytes = place.unread_bytes
                continue
            place.seen = seen
            place.process, place.offset = read_on(path, place.process, place.offset)
            if process := place.process:
                # Half a frame is no damage while it is still being written.
                place.unread_bytes, process.unread_bytes = process.unread_bytes, 0
                yield process

    def forget(self, process: StoredProcess) -> None:
        self._places[token_of_file(Path(process.file_name))] = _Place(is_forgotten=True)
