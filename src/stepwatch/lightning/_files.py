"""Lightning's file names, kept short and safe."""

import hashlib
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
