"""Reads a snapshot's file into each device's segments and history, in any form torch has had."""

import gzip
import io
import zlib
from collections import defaultdict
from typing import Any, BinaryIO, Final, TypeVar

import msgspec

from stepwatch.snapshots.contents import (
    AllocatorSettings,
    DeviceSnapshot,
    StoredBlock,
    StoredSegment,
    TraceEntry,
)
from stepwatch.snapshots.errors import damaged, no_snapshot, too_large
from stepwatch.snapshots.plain_pickle import check_head, load_plain
from stepwatch.system.text import plain
from stepwatch.system.units import size

_Value = TypeVar("_Value")

MAX_BYTES: Final = 2 * 10**9  # unpacked, which is 5 to 10 million entries with C++ frames
_CHUNK_BYTES = 1 << 22
_GZIP = b"\x1f\x8b"
_MEMORY_PER_BYTE = 5  # of the pickle: itself, and 8 bytes for each frame that it names in 2 or 5
_MEMORY_PER_CONTAINER = 200  # bytes for a dict or list, which a pickle can ask for with one
_MAX_DEVICES = 256  # torch numbers them in one byte
_MAX_CAUSE = 200  # characters of msgspec's message
_STATES = ("active_allocated", "active_pending_free", "active_awaiting_free", "inactive")


def read_snapshot(file: BinaryIO, size_bytes: int | None, room_bytes: int) -> list[DeviceSnapshot]:
    """The devices that were used, from a plain or gzipped file. Raises BadSnapshot.

    `room_bytes` is the memory that reading may take.
    """
    _check_size(size_bytes or 0, room_bytes)
    data = _pickle_in(file, room_bytes)
    if data.startswith(_GZIP):
        try:
            data = _pickle_in(gzip.GzipFile(fileobj=io.BytesIO(data)), room_bytes)
        except (OSError, EOFError, zlib.error):
            raise damaged("a gzip file that is damaged or cut short") from None
    _check_size(len(data), room_bytes, containers=data.count(b"}") + data.count(b"]"))
    loaded = load_plain(data)
    del data
    return _devices_in(loaded)


def _pickle_in(file: BinaryIO | gzip.GzipFile, room_bytes: int) -> bytes:
    whole = io.BytesIO()
    whole.write(head := file.read(_CHUNK_BYTES))
    if not head.startswith(_GZIP):
        check_head(head)
    while whole.write(file.read(_CHUNK_BYTES)):
        _check_size(whole.tell(), room_bytes)
    return whole.getvalue()


def _check_size(size_bytes: int, room_bytes: int, containers: int = 0) -> None:
    if size_bytes > MAX_BYTES:
        raise too_large(f"the limit for a snapshot is {size(MAX_BYTES)}")
    if size_bytes * _MEMORY_PER_BYTE + containers * _MEMORY_PER_CONTAINER > room_bytes:
        raise too_large(f"reading it could take more than the {size(room_bytes)} of free memory")


def _devices_in(loaded: Any) -> list[DeviceSnapshot]:
    match loaded:
        case {"segments": _}:
            pass
        case [] | [{"blocks": _}, *_]:  # as torch.cuda.memory_snapshot() gives
            loaded = {"segments": loaded}
        case _:
            raise no_snapshot("a pickle of other data, with no segments")
    seen: set[int] = set()
    segments = defaultdict[int, list[StoredSegment]](list)
    for at, each in enumerate(_as(list[StoredSegment], loaded["segments"], "segments", seen)):
        each.blocks = _as(list[StoredBlock], each.blocks, f"segments[{at}].blocks", seen)
        _complete_blocks(each)
        segments[each.device].append(each)
    traces = _as(list[Any], loaded.get("device_traces", []), "device_traces", seen)
    if max(len(traces) - 1, *segments, 0) >= _MAX_DEVICES:
        raise damaged(f"a damaged snapshot, with more than {_MAX_DEVICES} devices")
    entries = {
        at: _as(list[TraceEntry], each, f"device_traces[{at}]", seen)
        for at, each in enumerate(traces)
    }
    stored = loaded.get("allocator_settings", {})
    settings = _as(AllocatorSettings, stored, "allocator_settings", seen)
    used = sorted({*segments, *(at for at, each in entries.items() if each)})
    return [DeviceSnapshot(at, segments[at], entries.get(at, []), settings) for at in used]


def _as(kind: type[_Value], value: Any, place: str, seen: set[int]) -> _Value:
    """A pickled value as one of our types. `seen` holds the lists that were read before."""
    if isinstance(value, list) and value:
        if id(value) in seen:  # by which a small file could stand for any amount of work
            raise damaged(f"a damaged snapshot, whose {place} is a list that it has used before")
        seen.add(id(value))
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        cause, _, path = plain(str(error)[:_MAX_CAUSE]).partition(" - at `$")
        raise damaged(f"a damaged snapshot, at {place}{path.rstrip('`')}: {cause}") from None


def _complete_blocks(segment: StoredSegment) -> None:
    """Give each block its address and frames, where an older torch kept them otherwise."""
    address = segment.address
    for block in segment.blocks:
        if block.state not in _STATES:
            raise damaged("a damaged snapshot, with a block in no known state")
        block.address = address
        address += block.size
        if block.state != "inactive" and address > segment.address + segment.total_size:
            raise damaged("a damaged snapshot, with a block that lies outside its segment")
        match block.history:
            case [{"frames": frames}, *_]:
                block.frames = frames
