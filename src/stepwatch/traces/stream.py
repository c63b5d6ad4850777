"""A file's bytes as UTF-8, in pieces, however it was packed or encoded."""

import codecs
import contextlib
import itertools
import json
import queue
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, Final

from stepwatch.traces.errors import Damage, Unreadable

CHUNK_BYTES: Final = 1 << 19  # small enough for its events to stay in the cache

_GZIP = b"\x1f\x8b"
_MAX_LAYERS = 3  # a download of a .gz may be packed again
_ARCHIVES = {
    b"PK\x03\x04": "zip",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
}
_HEAD_BYTES = 8  # enough for any archive's mark, and to tell the encoding
_PIECES_AHEAD = 4  # which keeps the decoder fed and bounds the memory
_GZIP_FORMAT = zlib.MAX_WBITS | 16  # how zlib is told to expect a gzip header


def text_chunks(
    file: BinaryIO, damage: Damage, on_read: Callable[[int], None], size: int = CHUNK_BYTES
) -> Iterator[bytes]:
    head, chunks = _peek(_read(file, on_read, size))
    for _ in range(_MAX_LAYERS):
        if head.startswith(_GZIP):
            head, chunks = _peek(_gunzip(chunks, damage, size))
    for mark, name in _ARCHIVES.items():
        if head.startswith(mark):
            raise Unreadable(f"is packed with {name}, and only gzip is read. Unpack it first")
    encoding = json.detect_encoding(head)
    if encoding == "utf-8":
        return chunks
    if encoding == "utf-8-sig":  # not decoded, so that invalid bytes are still found and noted
        return itertools.chain([next(chunks).removeprefix(codecs.BOM_UTF8)], chunks)
    return (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))


@contextlib.contextmanager
def read_ahead(chunks: Iterator[bytes]) -> Iterator[Iterator[bytes]]:
    """The same chunks, read on another thread while the last one is decoded.

    Reading and unpacking release the GIL.
    """
    ready = queue.Queue[bytes | BaseException | None](_PIECES_AHEAD)
    is_abandoned = threading.Event()

    def produce() -> None:
        try:
            for chunk in chunks:
                ready.put(chunk)
                if is_abandoned.is_set():
                    return
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    def consume() -> Iterator[bytes]:
        while (chunk := ready.get()) is not None:
            if isinstance(chunk, BaseException):
                raise chunk
            yield chunk

    threading.Thread(target=produce, name="stepwatch-reader", daemon=True).start()
    try:
        yield consume()
    finally:
        is_abandoned.set()
        while not ready.empty():
            ready.get()


def _read(file: BinaryIO, on_read: Callable[[int], None], size: int) -> Iterator[bytes]:
    while chunk := file.read(size):
        on_read(len(chunk))
        yield chunk


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= _HEAD_BYTES:
            break
    return head, itertools.chain([head], chunks)


def _gunzip(chunks: Iterator[bytes], damage: Damage, size: int) -> Iterator[bytes]:
    """Unpack as much as there is. The gzip module drops what it has unpacked at a cut."""
    unpacker = zlib.decompressobj(_GZIP_FORMAT)
    try:
        for packed in chunks:
            while True:
                if unpacker.eof:
                    packed = packed.lstrip(b"\0\r\n ")  # padding
                    if not packed:
                        break
                    unpacker = zlib.decompressobj(_GZIP_FORMAT)
                before = unpacker.copy()
                text = unpacker.decompress(packed, size)
                yield text
                packed = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
                if not packed and not text:
                    break
    except zlib.error:
        damage.is_gzip_damaged = True
        yield from _up_to_the_fault(before, packed)
    else:
        damage.is_cut_short |= not unpacker.eof


def _up_to_the_fault(unpacker: "zlib._Decompress", packed: bytes) -> Iterator[bytes]:
    """What can be unpacked before a fault. A failing call returns nothing, so go byte by byte."""
    text = bytearray()
    try:
        for at in range(len(packed)):
            text += unpacker.decompress(packed[at : at + 1])
    except zlib.error:
        yield bytes(text)
