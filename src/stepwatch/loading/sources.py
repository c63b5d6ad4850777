"""Finds the traces and memory snapshots that paths, folders, patterns and URLs name."""

import contextlib
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from stepwatch.system.errors import InputError
from stepwatch.system.locations import file_system, is_url, shown
from stepwatch.traces.errors import Unreadable

_PATTERN = re.compile(r"[*?\[]")
_MAX_DIGITS = 24  # of a number in a name, which holds a time in nanoseconds with room to spare
_OWN_PROCESS_ONLY = ("memory://", "/dev/", "/proc/self/")
_SNAPSHOT_NAME = re.compile(r"(?i)\.pickle(\.gz)?$")
_PICKLE_NAME = re.compile(r"(?i)\.(pickle|pkl)(\.gz)?(\?|$)")
# A snapshot under any name, or torch.save's archive, whose refusal should not say "unpack it".
_PICKLE_HEAD = re.compile(rb"(?s)\x80[\x02-\x05].*(segments|total_size)|PK\x03\x04.*\.pkl")
_HEAD_BYTES = 400  # which hold the name of an archive's first file


class TraceFile(NamedTuple):
    """A local or remote file that may hold a trace, or a memory snapshot."""

    location: str
    size_bytes: int | None  # None for a pipe, or where a server does not say
    is_named: bool = True  # as opposed to found in a folder or by a pattern

    @property
    def name(self) -> str:
        return shown(self.location)

    @property
    def opens_anywhere(self) -> bool:
        """Whether another process could read it."""
        is_pipe = self.size_bytes is None and not is_url(self.location)
        return not (is_pipe or self.location.startswith(_OWN_PROCESS_ONLY))

    def is_pickle(self) -> bool:
        """Whether it is for the reader of snapshots, which also explains other pickles."""
        if not self.is_named:  # a folder's checkpoints and data sets are not worth a word
            return bool(_SNAPSHOT_NAME.search(self.location))
        if _PICKLE_NAME.search(self.location):
            return True
        if self.size_bytes is None or is_url(self.location):  # a look would use a pipe up
            return False
        try:
            with self.open() as file:
                return bool(_PICKLE_HEAD.match(file.read(_HEAD_BYTES)))
        except Unreadable:  # which reading it as a trace will explain
            return False

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The file, open for reading. Raises Unreadable."""
        with _as_unreadable(self.location):
            if is_url(self.location):
                system, path = file_system(self.location)
                file = system.open(path, "rb")
            else:
                file = open(self.location, "rb", buffering=0)  # noqa: SIM115
        with file:
            yield _ExplainingFile(file, self.location)  # type: ignore[misc]


class _ExplainingFile:
    """A file whose failures to read are raised as Unreadable, with their cause."""

    def __init__(self, file: BinaryIO, location: str) -> None:
        self._file, self._location = file, location

    def read(self, size: int) -> bytes:
        with _as_unreadable(self._location):
            return self._file.read(size)


def find_sources(locations: Iterable[str]) -> list[TraceFile]:
    """The files at these locations that are to be read as traces."""
    sources = find_files(locations)
    if are_pickles(sources):
        raise InputError(
            f"{sources[0].name} is a pickle, not a torch.profiler trace. If it is a memory "
            "snapshot, read it with `stepwatch report`"
        )
    return sources


def are_pickles(sources: list[TraceFile]) -> bool:
    """Whether all are. A pickle among traces is left out with a note, as any other file is."""
    return bool(sources) and all(each.is_pickle() for each in sources)


def find_files(locations: Iterable[str]) -> list[TraceFile]:
    """The files at these locations, each once, however often it is named."""
    found: dict[str, TraceFile] = {}
    for location in locations:
        try:
            with _as_unreadable(location):
                sources = _remote(location) if is_url(location) else _local(location)
        except Unreadable as error:
            raise InputError(f"{shown(location)} {error}") from None
        for each in sources:
            is_file = each.size_bytes is not None and not is_url(each.location)
            found.setdefault(os.path.realpath(each.location) if is_file else each.location, each)
    return list(found.values())


def _local(location: str) -> list[TraceFile]:
    path = location if os.path.exists(location) else os.path.expanduser(location)
    if os.path.isdir(path):
        return _sorted_or_refused(
            location, [_found(each) for each in _files_under(path)], is_folder=True
        )
    if os.path.exists(path) or not _PATTERN.search(path):
        status = os.stat(path)
        return [TraceFile(path, status.st_size if stat.S_ISREG(status.st_mode) else None)]
    matches = glob.glob(path, recursive=True)
    files = [x for each in matches for x in (_files_under(each) if os.path.isdir(each) else [each])]
    return _sorted_or_refused(location, [_found(each) for each in files if os.path.isfile(each)])


def _files_under(folder: str) -> Iterator[str]:
    os.listdir(folder)  # raises if it can't be read, as walk() does not
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (os.path.join(parent, name) for name in files if not name.startswith("."))
        yield from filter(os.path.isfile, paths)


def _found(path: str) -> TraceFile:
    return TraceFile(path, os.path.getsize(path), is_named=False)


def _remote(url: str) -> list[TraceFile]:
    first, link, rest = url.partition("::")  # a chain, such as a file in a remote archive
    if "://" not in first:  # a cache over another file system
        return [each._replace(location=f"{first}::{each.location}") for each in _remote(rest)]
    system, path = file_system(url)
    is_web = url.startswith(("http://", "https://"))
    if "*" in path.partition("?")[0] or (
        _PATTERN.search(path) and not is_web and not system.exists(path)
    ):
        entries, is_folder = system.glob(path, detail=True), False
        for name in [name for name, entry in entries.items() if entry["type"] == "directory"]:
            entries |= system.find(name, detail=True)
    elif (entry := system.info(path))["type"] == "directory" or url.endswith("/"):
        entries, is_folder = system.find(path, detail=True), True
    else:
        return [TraceFile(url, entry.get("size"))]
    sources = [
        TraceFile(
            _url_of(system, name, first, path) + link + rest, entry.get("size"), is_named=False
        )
        for name, entry in entries.items()
        if entry["type"] != "directory" and not name.rpartition("/")[2].startswith(".")
    ]
    return _sorted_or_refused(url, sources, is_folder)


def _url_of(system: Any, name: str, url: str, path: str) -> str:
    """A found file's URL, with the host that the file system's own names leave out."""
    url, path = url.rstrip("/"), path.rstrip("/")
    return url.removesuffix(path) + name if url.endswith(path) else system.unstrip_protocol(name)


def _sorted_or_refused(
    location: str, sources: list[TraceFile], is_folder: bool = False
) -> list[TraceFile]:
    if not sources:
        what = "holds no files" if is_folder else "matches no files"
        raise InputError(f"{shown(location)} {what}. Give a run folder, or torch.profiler traces")
    return sorted(sources, key=lambda each: _in_natural_order(each.location))


def _in_natural_order(text: str) -> list[str]:
    return [
        part.zfill(_MAX_DIGITS) if at % 2 else part
        for at, part in enumerate(re.split(r"(\d+)", text))
    ]


@contextlib.contextmanager
def _as_unreadable(location: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        cause = "does not exist, or can't be reached" if is_url(location) else "does not exist"
        raise Unreadable(f"{cause}. Give a run folder, or torch.profiler traces") from None
    except Exception as error:  # each remote file system has errors of its own
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        cause = " ".join(cause.replace(location, shown(location)).split()).rstrip(".")
        raise Unreadable(f"can't be read: {cause}") from None
