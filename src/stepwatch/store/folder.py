"""The run folder: the names of its files, claiming it for a run, and its launch files."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Final

import msgspec

from stepwatch.store.memory_records import OomKills
from stepwatch.store.records import FORMAT_VERSION, Launch, LaunchEnd, Outcome
from stepwatch.system.errors import InputError

DEFAULT_PARENT: Final = "stepwatch-runs"
WINDOWS_FOLDER: Final = "windows"
PAGE_NAME: Final = "report.html"
STOPPED_SUFFIX: Final = ".stopped.frames"  # its process went on, but could write no more

_OTHER_LAUNCHES_S = 3.0  # a report waits no longer for other ranks, of which one may be dead
_MAX_LAUNCH_BYTES = 1 << 24  # far more than a command line can be
_LAUNCH_NAME = re.compile(r"stepwatch(-rank\d+of\d+)?(\.[0-9a-f]+)?\.json")
_RANK_NAME = re.compile(r"rank-\d+-\w+(\.stopped)?\.frames")
_POLL_S = 0.05  # between looks at their launch files, which is too brief for a person to notice
_MAX_LABEL = 40  # characters, so that a name with it stays within any file system's limit


class NoDefaultFolder(Exception):
    """The default folder can't be made. That is no bad input, so the job still runs."""


def window_file(run: Path, rank: int, token: str, number: int) -> Path:
    return run / WINDOWS_FOLDER / f"rank-{rank}-{token}.{number}.pt.trace.json"


def summary_of(window: Path) -> Path:
    """The file with a window's summary. It is hidden, so that the folder reads as one of traces."""
    return window.with_name(f".{window.name.removesuffix('.pt.trace.json')}.summary")


def rank_file_name(rank: int, token: str) -> str:
    return f"rank-{rank}-{token}.frames"


def profile_file_name(span: str, rank: int, token: str) -> str:
    return f"functions-{safe_name(span)}-rank-{rank}-{token}.prof"


def safe_name(label: str) -> str:
    return re.sub(r"[^\w.-]+", "_", label, flags=re.ASCII)[:_MAX_LABEL]


def is_launch_name(name: str) -> bool:
    return bool(_LAUNCH_NAME.fullmatch(name))


def is_rank_name(name: str) -> bool:
    return bool(_RANK_NAME.fullmatch(name))


def rank_of_file(path: Path) -> int:
    return int(path.name.split("-")[1])


def token_of_file(path: Path) -> str:
    return path.name.split("-")[2].partition(".")[0]


def by_rank(files: list[Path]) -> dict[int, list[Path]]:
    groups: dict[int, list[Path]] = {}
    for path in sorted(files, key=rank_of_file):
        groups.setdefault(rank_of_file(path), []).append(path)
    return groups


def launch_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if is_launch_name(path.name))


def rank_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if is_rank_name(path.name))


def holds_run(folder: Path) -> bool:
    return bool(launch_files(folder) or rank_files(folder))


def runs_in(folder: Path) -> list[Path]:
    children = (each for each in folder.iterdir() if each.is_dir())
    return [each for each in children if os.access(each, os.R_OK) and holds_run(each)]


def claim(
    out: str | os.PathLike[str] | None,
    launch: Launch,
    label: str,
    rank: tuple[int, int] | None = None,
    joins: Callable[[list[Launch]], bool] | None = None,
    shown: str | None = None,
) -> Path:
    """Start a run in `out`, or in a new default folder, and return its launch file.

    Processes that each give their `rank` and the same world size share one folder, and so do
    the launches of one job. `joins` says whether this one belongs with those that are there.
    """
    folder = local_folder(DEFAULT_PARENT if out is None else out)
    try:
        folder = _new_folder(folder, label) if out is None else folder
        folder.mkdir(parents=True, exist_ok=True)
        if rank:
            ending = f"of{rank[1]}.json"
            path = folder.absolute() / f"stepwatch-rank{rank[0]}{ending}"
            taken = any(not file.name.endswith(ending) for file in launch_files(folder))
        else:
            path, taken = folder.absolute() / "stepwatch.json", holds_run(folder)
        if not launch.job and not taken and _create(path, launch):
            return path
        if (launch.job or joins) and is_free_for(folder, launch.job, joins):
            # Unique across nodes, whose folders may be copied together.
            paths = (path.with_suffix(f".{os.urandom(4).hex()}.json") for _ in itertools.count())
            return next(each for each in paths if _create(each, launch))
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise (NoDefaultFolder if out is None else InputError)(
            f"can't record into {folder}: {cause}. Choose a folder that can be written to"
        ) from None
    raise InputError(
        f"{shown or folder} already holds a run. Choose another folder, or delete that one"
    )


def local_folder(out: str | os.PathLike[str]) -> Path:
    if not os.fspath(out) or re.match(r"\w{2,}://", os.fspath(out)):
        raise InputError(f"can't record into {os.fspath(out)!r}: give the path of a local folder")
    return Path(os.path.expanduser(out))


def is_free_for(
    folder: Path, job: str, joins: Callable[[list[Launch]], bool] | None = None
) -> bool:
    """Whether a job may record into a folder: it is empty, or holds only that job's launches."""
    if not folder.is_dir():
        return True
    # Another rank's file is empty for a moment.
    launches = [read_launch(path) for path in launch_files(folder)]
    known = list(filter(None, launches))
    if known:
        return all(x.job == job for x in known) if joins is None else joins(known)
    return bool(job) and bool(launches or not rank_files(folder))


def default_name(label: str) -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{safe_name(label)}"


def _new_folder(parent: Path, label: str) -> Path:
    parent.mkdir(exist_ok=True)
    name = default_name(label)
    for attempt in itertools.count(1):
        folder = parent / (name if attempt == 1 else f"{name}-{attempt}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _create(path: Path, launch: Launch) -> bool:
    try:
        with path.open("xb") as file:
            file.write(_as_json(launch))
    except FileExistsError:
        return False
    except OSError:
        with contextlib.suppress(OSError):
            path.unlink()
        raise
    return True


def _as_json(launch: Launch) -> bytes:
    return msgspec.json.format(msgspec.json.encode(launch)) + b"\n"


def end_launch(
    path: Path,
    launch: Launch,
    outcome: Outcome,
    exit_code: int | None = None,
    oom_kills: OomKills | None = None,
) -> None:
    """Write how a launch ended. It fails silently, as whoever recorded has warned already."""
    end = LaunchEnd(time.time(), outcome, exit_code, oom_kills=oom_kills)
    content = _as_json(msgspec.structs.replace(launch, end=end))
    draft = path.with_suffix(".draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError:
        # On a full disk, the file's last block may still have room.
        try:
            with path.open("r+b") as file:
                draft.unlink(missing_ok=True)
                file.write(content)
        except FileNotFoundError:
            pass
        except OSError:
            _keep_end_elsewhere(launch, end)


def wait_for_launches(folder: Path, but: Path | None = None) -> None:
    """Wait briefly for the other ranks and nodes to end, so that they are in the report."""
    deadline = time.monotonic() + _OTHER_LAUNCHES_S
    waiting = [path for path in launch_files(folder) if path != but]
    while waiting and time.monotonic() < deadline:
        if (launch := read_launch(waiting[-1])) and not launch.end:
            time.sleep(_POLL_S)
        else:
            waiting.pop()


class _Versioned(msgspec.Struct):
    """The one field that a launch file of any format has."""

    format: int


def read_launch(path: Path) -> Launch | None:
    """The launch in a file, or None if that is damaged."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_LAUNCH_BYTES)
        check_version(path, msgspec.json.decode(content, type=_Versioned).format)
        return _with_end_from_elsewhere(msgspec.json.decode(content, type=Launch))
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} is in run format {version}, and this stepwatch reads up to "
            f"{FORMAT_VERSION}. Upgrade stepwatch to open it"
        )


def _spare_end_file(launch: Launch) -> Path:
    """Where a launch's end is kept if the run folder takes no more writes."""
    import tempfile  # it loads shutil and random, which would slow every script's start

    return Path(tempfile.gettempdir(), f"stepwatch-end-{launch.owner.pid}-{launch.started_at}.json")


def _keep_end_elsewhere(launch: Launch, end: LaunchEnd) -> None:
    with contextlib.suppress(OSError), _spare_end_file(launch).open("xb") as file:
        file.write(msgspec.json.encode(msgspec.structs.replace(end, is_kept_elsewhere=True)))


def _with_end_from_elsewhere(launch: Launch) -> Launch:
    with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        if not launch.end and os.path.isfile(path := _spare_end_file(launch)):
            end = msgspec.json.decode(path.read_bytes(), type=LaunchEnd)
            return msgspec.structs.replace(launch, end=end)
    return launch
