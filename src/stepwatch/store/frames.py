"""Records as checksummed frames, so that a file cut anywhere keeps all that came before."""

import struct
from collections.abc import Iterator
from typing import Final
from zlib import crc32

import msgspec

from stepwatch.store.records import FORMAT_VERSION, RECORD_TYPES, Record

MAGIC: Final = b"stepwatch\n"
FILE_HEADER: Final = MAGIC + FORMAT_VERSION.to_bytes(2, "little")

_FRAME_HEADER = struct.Struct("<IIB")  # payload length, checksum, kind
_DECODERS = [msgspec.msgpack.Decoder(kind) for kind in RECORD_TYPES]


class TornFrameError(Exception):
    """A file ends in bytes that are no whole frame."""

    def __init__(self, unread_bytes: int) -> None:
        super().__init__(unread_bytes)
        self.unread_bytes = unread_bytes


def encode(record: Record) -> bytes:
    kind = RECORD_TYPES.index(type(record))
    payload = msgspec.msgpack.encode(record)
    return _FRAME_HEADER.pack(len(payload), crc32(payload, kind + 1), kind) + payload


def decode(frames: memoryview) -> Iterator[Record]:
    """Yield each whole frame's record, then raise TornFrameError if anything else follows."""
    at, size = 0, len(frames)
    while at + _FRAME_HEADER.size <= size:
        length, checksum, kind = _FRAME_HEADER.unpack_from(frames, at)
        end = at + _FRAME_HEADER.size + length
        payload = frames[end - length : end]
        if end > size or crc32(payload, kind + 1) != checksum:
            break
        if kind < len(_DECODERS):  # later releases may add kinds
            try:
                yield _DECODERS[kind].decode(payload)
            except (msgspec.DecodeError, UnicodeDecodeError):
                break
        at = end
    if at < size:
        raise TornFrameError(size - at)
