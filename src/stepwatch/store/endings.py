"""How a launch ended, kept in the machine's temporary folder when its own took no more writes."""

import contextlib
import os
from pathlib import Path

import msgspec

from stepwatch.store.records import Launch, LaunchEnd


def _file_of(launch: Launch) -> Path:
    import tempfile

    return Path(tempfile.gettempdir(), f"stepwatch-end-{launch.owner.pid}-{launch.started_at}.json")


def keep_elsewhere(launch: Launch, end: LaunchEnd) -> None:
    with contextlib.suppress(OSError), _file_of(launch).open("xb") as file:
        file.write(msgspec.json.encode(msgspec.structs.replace(end, is_kept_elsewhere=True)))


def with_end_from_elsewhere(launch: Launch) -> Launch:
    with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        if not launch.end and os.path.isfile(path := _file_of(launch)):
            end = msgspec.json.decode(path.read_bytes(), type=LaunchEnd)
            return msgspec.structs.replace(launch, end=end)
    return launch
