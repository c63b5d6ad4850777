"""Loads a pickle that holds only plain data, and refuses any other.

Refusing classes keeps a pickle from running code, but not from doing harm: nine bytes can make
the unpickler fill 64 GB, and a nested tuple as a key can overflow its stack or be hashed for ever.
So the opcodes are checked first, by a regular expression, since there can be 100 million.
"""

import io
import pickle
import re
from typing import Any, NoReturn

from stepwatch.snapshots.errors import BadSnapshot, damaged, no_snapshot
from stepwatch.system.text import plain

_PROTOCOLS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_OLD_CHECKPOINT = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # torch.save's magic number
_HEAD_BYTES = 32  # which hold that in any protocol
_SHORT_TEXT = 48  # bytes. The pattern has a branch for each length, and Python skips longer texts
_OPCODES_AT_ONCE = 1000  # in one match, which keeps a mark for each
_LONGEST_OPCODE = 32  # bytes, apart from texts: a pair of numbers with frames between them
_MAX_NAME = 100  # characters of a refused class's name
_LENGTH_BYTES = {pickle.SHORT_BINUNICODE: 1, pickle.BINUNICODE: 4}
_CUT_SHORT = "cut short, as if it were not written or copied to its end"


class _PlainUnpickler(pickle.Unpickler):
    """An unpickler that can reach no class and no function."""

    def find_class(self, module: str, name: str) -> NoReturn:
        what = plain(f"{module[:_MAX_NAME]}.{name[:_MAX_NAME]}")
        raise no_snapshot(f"a pickle of Python objects ({what}), which could run code if loaded")


class _WholeBuffer(io.BytesIO):
    """Hands the unpickler all its bytes at once.

    If it read a frame at a time, it would drop the end of one that stops inside an opcode, and so
    come to other opcodes than those that were checked.
    """

    def peek(self, size: int = 0) -> bytes:
        return self.getvalue()[self.tell() :]


def check_head(head: bytes) -> None:
    """Raise BadSnapshot if a file's first bytes show that it is something else."""
    if not head:
        raise damaged("empty")
    if head.startswith(b"PK\x03\x04"):
        raise no_snapshot("a zip archive, such as a checkpoint from torch.save")
    if not head.startswith(_PROTOCOLS):
        raise damaged(_CUT_SHORT) if head == pickle.PROTO else no_snapshot("no binary pickle")
    if _OLD_CHECKPOINT in head[:_HEAD_BYTES]:
        raise no_snapshot("a checkpoint from torch.save")


def load_plain(data: bytes) -> Any:
    """The dicts, lists, texts and numbers in a pickle. Raises BadSnapshot."""
    check_head(data)
    _check_opcodes(data)
    try:
        return _PlainUnpickler(_WholeBuffer(data)).load()
    except (BadSnapshot, MemoryError):
        raise
    except Exception:  # a broken pickle can raise nearly anything
        raise damaged("a damaged pickle") from None


def _check_opcodes(data: bytes) -> None:
    """Check all that the unpickler will read: up to the end, or to the first class."""
    harmless, at = _harmless_opcodes(len(data)), 0
    while True:
        while found := harmless.match(data, at):
            at = found.end()
        opcode = data[at : at + 1]
        if opcode in (pickle.STOP, pickle.GLOBAL, pickle.STACK_GLOBAL):
            return
        if width := _LENGTH_BYTES.get(opcode):
            at += 1 + width + int.from_bytes(data[at + 1 : at + 1 + width], "little")
        elif len(data) - at < _LONGEST_OPCODE and not data.endswith(pickle.STOP):
            raise damaged(_CUT_SHORT)
        else:
            raise no_snapshot(f"a damaged pickle or one of other data (see byte {at:,})")


def _harmless_opcodes(file_bytes: int) -> re.Pattern[bytes]:
    """A run of the opcodes that snapshots are made of, with the most frequent first."""
    frame = rb"(?:\x95.{8})"
    longs = b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(9))
    number = rb"(?:K.|M..|J....|\x8a(?:%b|\x09.{8}\x00))" % longs  # of 64 bits at most
    lengths = range(_SHORT_TEXT)
    # The unpickler makes room for the highest index, and no file has more objects than bytes.
    whole, bits = divmod(min(file_bytes.bit_length(), 31), 8)
    index = rb".{%d}[\x00-\x%02x]\x00{%d}" % (whole, 2**bits - 1, 3 - whole)
    opcodes = [
        rb"h.",  # BINGET
        rb"j....",  # LONG_BINGET
        rb"[\x94(}\]aesuN\x88\x89)]",  # MEMOIZE, MARK, dicts, lists and constants
        # The only tuples are pools' ids, which are pairs of numbers. So none can hold another.
        rb"%b(?:%b?%b%b?\x86)?" % (number, frame, number, frame),
        rb"\x8c(?:%b)" % b"|".join(rb"\x%02x.{%d}" % (n, n) for n in lengths),
        rb"X(?:%b)" % b"|".join(rb"\x%02x\x00\x00\x00.{%d}" % (n, n) for n in lengths),
        rb"q.|r" + index,  # BINPUT and LONG_BINPUT
        rb"G.{8}|\x80.|" + frame,  # BINFLOAT, PROTO and FRAME
    ]
    return re.compile(rb"(?:%b){1,%d}" % (b"|".join(opcodes), _OPCODES_AT_ONCE), re.DOTALL)
