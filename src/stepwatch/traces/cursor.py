"""A place in a stream of JSON text, from which whole values are taken."""

import json
import re
from collections.abc import Iterator

import msgspec
import numpy as np

from stepwatch.traces.errors import (
    MAX_DEPTH,
    MAX_VALUE_BYTES,
    Damage,
    too_blank,
    too_deep,
    too_large,
)
from stepwatch.traces.repair import Incomplete, mend

_NOT_SPACE = re.compile(rb"\S")
_CLOSED = re.compile(rb"\}\s*\]\s*\}?\s*$")
_FIRST_WINDOW = 4096  # bytes in which a value is first looked for, which hold an ordinary event
_LONGEST_TOKEN = 32  # bytes. A fault nearer than this to the end may be a number or word cut in two
_KEPT_WHILE_SEEKING = 1024  # bytes, so that a match across two chunks is still found

_check = msgspec.json.Decoder(msgspec.Raw).decode
# Only the end of a value is wanted from it, so it builds as little as it can.
_measure = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len).raw_decode
_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"', re.DOTALL)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_BLOCK = 512  # bytes. Real traces open far fewer than MAX_DEPTH brackets in one
_WORTH_A_BOUND = 16 * _BLOCK  # bytes. Under this, the exact depth is cheap enough to count at once
_WINDOW_GROWTH = 8  # times, so that even the largest value is parsed only a few times


class Cursor:
    """A position in a stream of JSON text, which keeps only what is still ahead of it."""

    def __init__(self, chunks: Iterator[bytes], damage: Damage) -> None:
        self._chunks, self._damage = chunks, damage
        self._text, self._at = b"", 0
        self._dropped = 0

    @property
    def offset(self) -> int:
        return self._dropped + self._at

    def ahead(self, size: int) -> bytes:
        """The next bytes, which are fewer only at the end."""
        if (missing := self._at + size - len(self._text)) > 0:
            parts = []
            while missing > 0 and (chunk := next(self._chunks, None)) is not None:
                parts.append(chunk)
                missing -= len(chunk)
            if parts:
                self._text = b"".join([self._text[self._at :], *parts])
                self._dropped, self._at = self.offset, 0
        return self._text[self._at : self._at + size]

    def advance(self, size: int) -> None:
        self._at += size

    def peek(self) -> bytes:
        """Move past white space, and return the byte there. Empty at the end."""
        limit = self.offset + MAX_VALUE_BYTES
        while not (match := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if self.offset > limit:
                raise too_blank()
            if not self.ahead(1):
                return b""
        self._at = match.start()
        return match[0]

    def accept(self, byte: bytes) -> bool:
        if is_next := self.peek() == byte:
            self.advance(1)
        return is_next

    def seek(self, pattern: re.Pattern[bytes]) -> bool:
        """Move to the last byte of the next match, or else to the end."""
        while not (match := pattern.search(self._text, self._at)):
            self._at = max(self._at, len(self._text) - _KEPT_WHILE_SEEKING)
            kept = len(self._text) - self._at
            if len(self.ahead(kept + 1)) == kept:
                self._at = len(self._text)
                return False
        self._at = match.end() - 1
        return True

    def take_value(self) -> bytes:
        """The value here, as strict JSON. Raises Incomplete at a cut, and Unrepairable at junk."""
        size = _FIRST_WINDOW
        while True:
            window = self.ahead(size)
            try:
                value, length = self._value_in(window, is_all=len(window) < size)
            except Incomplete:
                if len(window) < size:
                    raise
                if size > MAX_VALUE_BYTES:
                    raise too_large() from None
                size = min(_WINDOW_GROWTH * size, MAX_VALUE_BYTES + _FIRST_WINDOW)
                continue
            if length > MAX_VALUE_BYTES:
                raise too_large()
            self.advance(length)
            return value

    def _value_in(self, window: bytes, is_all: bool) -> tuple[bytes, int]:
        """The first value and its length. A valid one skips the repairs, which have to guess."""
        try:
            length = _measure(window.decode("latin-1"))[1]
        except RecursionError:
            raise too_deep() from None
        except json.JSONDecodeError as error:
            at_the_end = error.msg.startswith("Unterminated") or (
                len(window) - error.pos < _LONGEST_TOKEN
            )
            # A fault in a file's last bytes looks like a cut, but for the brackets that close it.
            if at_the_end and not (is_all and _CLOSED.search(window[-_LONGEST_TOKEN:])):
                raise Incomplete from None
        else:
            if len(window) - length < _LONGEST_TOKEN and not is_all:
                raise Incomplete
            if is_strict(value := window[:length]):
                return value, length
        value, length, faults = mend(window, is_all)
        self._damage.repairs |= faults
        self._damage.repaired += 1
        return value, length


def is_strict(value: bytes) -> bool:
    """Whether it is one valid value. Raises if it nests too deep."""
    try:
        _check(value)
    except msgspec.DecodeError:
        return False
    except RecursionError:
        raise too_deep() from None
    if is_too_deep(value):
        raise too_deep()
    return is_utf8(value)


def is_utf8(text: bytes) -> bool:
    return text.isascii() or text.decode(errors="replace").encode() == text


def is_too_deep(text: bytes) -> bool:
    """Whether JSON nests deeper than the limit.

    Brackets in strings are taken out only if counting them too gives a depth past the limit.
    """
    if len(text) <= MAX_DEPTH or (len(text) > _WORTH_A_BOUND and _upper_bound(text) <= MAX_DEPTH):
        return False
    return _depth(text) > MAX_DEPTH and _depth(_STRING.sub(b"", text)) > MAX_DEPTH


def _depth(text: bytes) -> int:
    steps = text.translate(_STEPS, _NOT_BRACKETS)
    if len(steps) <= MAX_DEPTH:
        return 0
    return int(np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max())


def _upper_bound(text: bytes) -> int:
    """A cheap bound on the depth, as if each block opened all its brackets before closing any."""
    whole = len(text) // _BLOCK * _BLOCK
    folded = np.frombuffer(text, np.uint8, whole) | 0x20  # [ and ] become { and }
    opened, closed = (
        # Adds eight bytes at a time. None of them can pass 255 in a block.
        (folded == ord(bracket))
        .view(np.uint64)
        .reshape(-1, _BLOCK // 8)
        .sum(axis=1)
        .view(np.uint8)
        .reshape(-1, 8)
        .sum(axis=1, dtype=np.int64)
        for bracket in "{}"
    )
    after = (opened - closed).cumsum()
    in_the_rest = text.count(b"{", whole) + text.count(b"[", whole)
    return int(max((after + closed).max(), after[-1] + in_the_rest))
