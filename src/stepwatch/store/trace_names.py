"""Names in a window's trace. Kineto writes plain ASCII only, so other names travel in hex."""

import json
import re
from typing import Final

from stepwatch.store.records import storable

MODULE_PATH: Final = "[module] "
FETCH_NAME: Final = "stepwatch.iterate"

_PREFIX = "stepwatch~"
_SURVIVES = re.compile(r"[ !#-\[\]-~]+")
_ENCODED = re.compile(rb'"(%b(?:[0-9a-f]{2})*)"' % _PREFIX.encode())


def encoded(name: str) -> str:
    if _SURVIVES.fullmatch(name) and not name.startswith(_PREFIX):
        return name
    return _PREFIX + storable(name).encode().hex()


def decoded(name: str) -> str:
    if not re.fullmatch(f"{_PREFIX}(?:[0-9a-f]{{2}})*", name):
        return name
    return bytes.fromhex(name.removeprefix(_PREFIX)).decode(errors="replace")


def restored(text: bytes) -> bytes:
    """A trace's JSON, with each encoded name as it was given."""
    return _ENCODED.sub(lambda match: json.dumps(decoded(match[1].decode())).encode(), text)
