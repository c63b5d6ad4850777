"""Lightning's file names, kept short and safe."""

import hashlib
import os
import re

from stepwatch.store.records import storable

_UNSAFE = re.compile(r'[\\/:*?"<>|\x00-\x1f_]+')
_MAX_BYTES = 255


def file_name(parts: list[str], ending: str) -> str:
    name = _UNSAFE.sub("_", storable("-".join(parts))).strip() or "profile"
    room = _MAX_BYTES - len(ending)
    if len(name.encode()) > room:
        # Both ends, since a callback's hook comes last.
        head, tail = name.encode()[: room - 60], name.encode()[-48:]
        name = f"{head.decode(errors='ignore')}~{fingerprint(name)}~{tail.decode(errors='ignore')}"
    return name + ending


def fingerprint(name: str) -> str:
    return hashlib.sha256(storable(name).encode()).hexdigest()[:8]


def append(location: str, text: str) -> None:
    if "://" not in location:
        os.makedirs(os.path.dirname(location) or ".", exist_ok=True)
        with open(location, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
        return
    import fsspec

    with fsspec.open(location, "a", encoding="utf-8", errors="backslashreplace") as remote:
        remote.write(text)
