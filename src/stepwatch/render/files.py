"""Writes the file that a command was asked for. An older one is replaced only by a whole one."""

import contextlib
import gzip
import io
import os
import sys
from collections.abc import Iterable, Iterator
from typing import IO

from stepwatch.store.folder import is_launch_name, is_rank_name
from stepwatch.system.errors import InputError, reason_for
from stepwatch.system.locations import create, is_url, shown

STDOUT = "-"
_GZIP_LEVEL = 6  # the gzip command's default, which is far faster than the module's 9
_MAX_DRAFT_NAME = 64  # characters of the name, so that the draft's stays within the system's limit


def check_output(location: str, inputs: Iterable[str] = ()) -> None:
    """Raise InputError, before the work begins, if a file can't or must not be written there."""
    if not location or (location.startswith("-") and location != STDOUT):
        raise InputError(f"{location!r} is no name for a file. Give one, or - for stdout")
    if location == STDOUT or is_url(location):
        return
    path = os.path.expanduser(location)
    if os.path.isdir(path) or path.endswith(("/", os.sep)):
        raise InputError(f"{location} is a folder. Give the name of a file")
    name = os.path.basename(path)
    if os.path.isfile(path) and (
        is_launch_name(name)
        or is_rank_name(name)
        or any(os.path.isfile(each) and os.path.samefile(each, path) for each in inputs)
    ):
        raise InputError(f"{location} is a recording, and would be lost. Choose another name")


def write_text(location: str, parts: Iterable[str]) -> int:
    """Write text as UTF-8, gzipped if the name ends in `.gz`. Return its length."""
    try:
        with _opened(location) as raw, contextlib.ExitStack() as stack:
            packs = location.endswith(".gz")
            file = stack.enter_context(gzip.GzipFile("", "wb", _GZIP_LEVEL, raw)) if packs else raw
            return sum(file.write(part.encode("utf-8", "backslashreplace")) for part in parts)
    except (InputError, BrokenPipeError):
        raise
    except Exception as error:
        if not isinstance(error, OSError) and not is_url(location):
            raise  # a fault of ours. Each remote file system has errors of its own
        cause = reason_for(error)
        raise InputError(f"can't write {shown(location)}: {cause}. Choose another place") from None


@contextlib.contextmanager
def _opened(location: str) -> Iterator[IO[bytes] | io.BufferedIOBase]:
    if location == STDOUT:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    path = location if is_url(location) else os.path.expanduser(location)
    if is_url(location) or (os.path.exists(path) and not os.path.isfile(path)):  # as /dev/stdout
        with create(path) as file:
            yield file
        return
    folder, name = os.path.split(path := os.path.realpath(path))
    draft = os.path.join(folder, f".{name[:_MAX_DRAFT_NAME]}.{os.urandom(4).hex()}.draft")
    try:
        with create(draft) as file:
            yield file
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
