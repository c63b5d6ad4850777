"""Holds JSON to the limit on nesting. The decoder's own limit differs between Pythons."""

import re

import numpy as np

from stepwatch.traces.faults import MAX_DEPTH

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"', re.DOTALL)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_BLOCK = 512  # bytes. Real traces open far fewer than MAX_DEPTH brackets in one


def is_too_deep(text: bytes) -> bool:
    """Brackets in strings are taken out only if counting them too gives a depth past the limit."""
    if len(text) <= MAX_DEPTH or (len(text) > 16 * _BLOCK and _upper_bound(text) <= MAX_DEPTH):
        return False
    return _depth(text) > MAX_DEPTH and _depth(_STRING.sub(b"", text)) > MAX_DEPTH


def _depth(text: bytes) -> int:
    steps = text.translate(_STEPS, _NOT_BRACKETS)
    if len(steps) <= MAX_DEPTH:
        return 0
    return int(np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max())


def _upper_bound(text: bytes) -> int:
    """As if each block opened all its brackets before it closed any. A third of _depth's cost."""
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
