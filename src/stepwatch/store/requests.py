"""Messages about windows: to and from `stepwatch capture`, and to the process that saves one.

The command and a live run's processes talk through files in the run folder.
"""

import contextlib
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

_Message = TypeVar("_Message", bound=Struct)

_FOLDER = "requests"


class Request(Struct, frozen=True):
    """A request for a window of some steps, on every rank."""

    steps: int
    expires_at: float
    at_step: int | None = None  # set once the ranks have said where they are


class Reply(Struct, frozen=True):
    """One rank's answer to a request: where it is, and later what became of the window."""

    rank: int
    world_size: int
    step: int
    steps_per_s: float
    state: Literal["ready", "saved", "failed"] = "ready"
    detail: str = ""  # the window's file, or why there is none


class RawWindow(NamedTuple):
    """What a training process hands to the helper process that saves a window."""

    raw: str  # the file that Kineto wrote
    path: str  # in the run folder
    unfinished_step: int | None
    has_steps: bool
    rank: int
    world_size: int
    earlier_operators: list[Any]  # the sum that the helper returned last


def request_file(run: Path, name: str) -> Path:
    return run / _FOLDER / f"{name}.request"


def reply_file(run: Path, name: str, process: str) -> Path:
    return run / _FOLDER / f"{name}.{process}.reply"


def read_requests(run: Path) -> dict[str, Request]:
    # Called at every tick, and there is nearly never such a folder.
    if not os.access(os.path.join(run, _FOLDER), os.F_OK):
        return {}
    return _read(run, "*.request", Request)


def read_replies(run: Path, name: str) -> list[Reply]:
    return list(_read(run, f"{name}.*.reply", Reply).values())


def write(path: Path, message: Struct) -> None:
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_bytes(msgspec.json.encode(message))
    draft.replace(path)


def withdraw(run: Path, name: str) -> None:
    with contextlib.suppress(OSError):
        for path in (request_file(run, name), *(run / _FOLDER).glob(f"{name}.*")):
            path.unlink(missing_ok=True)
        (run / _FOLDER).rmdir()


def _read(run: Path, pattern: str, kind: type[_Message]) -> dict[str, _Message]:
    found = {}
    with contextlib.suppress(OSError):
        for path in (run / _FOLDER).glob(pattern):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                found[path.stem] = msgspec.json.decode(path.read_bytes(), type=kind)
    return found
