"""Gives each distinct stack a number, as a node in a tree of frames."""

import contextlib
import itertools
import re
import struct
import weakref
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from stepwatch.record.accelerator import initialised_check
from stepwatch.record.native.core import core
from stepwatch.record.sampling.code_facts import callee_at, describe_function, line_at
from stepwatch.record.sampling.data_flow import note_flow
from stepwatch.store.records import Function, Stacks, storable
from stepwatch.store.samples import COPYING_CALLS, NODE, READING_CALLS

Code = tuple[CodeType, dict[str, Any]]  # with its globals

_FRAME = struct.Struct("qq")  # in a packed stack: its code's id, and its instruction's offset
# Compilers and imports have so many stacks that theirs would fill the table. They end here.
_ENDLESS = re.compile(r"convert_frame\.py$|compile_fx\.py$|^<frozen importlib")
_DEVICE_CALLS = COPYING_CALLS | READING_CALLS
_MAX_NODES = _MAX_NAMES = 30_000  # all of which are written, so these keep a long run small
_SHORTEN_FROM = 2 / 3  # of the nodes. The rest is kept for the user's frames
_LIBRARY_FRAMES_WHEN_SHORT = 3  # enough to tell which library call the user's line is in
# Of the caches, which are emptied at these sizes to keep memory flat.
_MAX_REMEMBERED_BYTES, _MAX_PLACES = 2 << 20, 16384


class _Described(NamedTuple):
    """What is known of one code object, and whether stacks are cut at it."""

    code: "weakref.ref[CodeType]"  # weak, since Dynamo frees a compiled graph when its code goes
    function: Function
    is_last: bool  # no frame inside it is kept
    is_first: bool  # nor one outside it: a forked worker still has its parent's


def _may_use_a_device(code: CodeType) -> bool:
    if _DEVICE_CALLS.isdisjoint(code.co_names):
        return False
    is_initialised = initialised_check()
    return bool(is_initialised and is_initialised())


class StackTable:
    """The tables of functions, frames and names that samples refer to by number."""

    def __init__(self) -> None:
        self._functions: dict[Function, int] = {}
        self._nodes: dict[tuple[int, int, int, int], int] = {}
        self._names: dict[str, int] = {}
        self._codes: Mapping[int, Code] = {}
        self._described: dict[int, _Described] = {}
        self._places: dict[tuple[int, int], tuple[int, int]] = {}
        # The outer parts of stacks too, so that a new one costs only its new frames. Each has its
        # node, and whether frames inside it are left out.
        self._stacks: dict[bytes, tuple[int, bool]] = {}
        self._remembered_bytes = 0
        self.is_full = False

    @contextlib.contextmanager
    def reading(self, codes: Mapping[int, Code]) -> Iterator[None]:
        """Use this code for the stacks that are numbered within the block."""
        # Other code may have the address of some that was freed.
        is_stale = any(not self._described[key].code() for key in self._described.keys() & codes)
        if is_stale or len(self._places) > _MAX_PLACES:
            self._described, self._places, self._stacks = {}, {}, {}
        if self._remembered_bytes > _MAX_REMEMBERED_BYTES:
            self._stacks, self._remembered_bytes = {}, 0
        self._codes = codes
        try:
            yield
        finally:
            self._codes = {}

    def number(self, packed: bytes) -> int:
        known = self._stacks.get(packed)
        return known[0] if known else self._add(packed)

    def name(self, text: str | None) -> int:
        if not text or (text not in self._names and len(self._names) >= _MAX_NAMES):
            return 0
        return self._names.setdefault(text, len(self._names) + 1)

    def function_name(self, packed: bytes, *, outermost: bool = False) -> str:
        """The name of a stack's innermost function, or of its outermost."""
        described = self._describe(_FRAME.unpack_from(packed, -_FRAME.size * outermost)[0])
        return described.function.name if described else ""

    def since(self, sent: tuple[int, int, int]) -> tuple[Stacks | None, tuple[int, int, int]]:
        """What was added after the sizes in `sent`, and the sizes now."""
        sizes = len(self._functions), len(self._nodes), len(self._names)
        if sizes == sent:
            return None, sizes
        tables: tuple[dict[Any, int], ...] = self._functions, self._nodes, self._names
        functions, nodes, names = (
            list(itertools.islice(reversed(table), size - done))[::-1]
            for table, size, done in zip(tables, sizes, sent, strict=True)
        )
        packed = b"".join(itertools.starmap(NODE.pack, nodes))
        return Stacks(functions, packed, list(map(storable, names))), sizes

    def _add(self, packed: bytes) -> int:
        if len(self._nodes) > _MAX_NODES * _SHORTEN_FROM:
            packed = self._shortened(packed)
        start = 0
        while start < len(packed) and packed[start:] not in self._stacks:
            start += _FRAME.size
        node, is_ended = self._stacks.get(packed[start:], (0, False))
        is_whole = True  # or the missing code may be found another time
        for at in range(start - _FRAME.size, -1, -_FRAME.size):
            if is_ended:
                break
            core.make_way()
            key, offset = _FRAME.unpack_from(packed, at)
            described = self._describe(key)
            place = described and self._place(key, offset, described)
            if described and place:
                if described.function.name == "_wrapped_call_impl":
                    self._note_callers(packed[at + _FRAME.size :])
                is_ended = described.is_last
                if described.function.package != "stepwatch":
                    child = self._child(0 if described.is_first else node, described, place)
                    node, is_ended = child or node, is_ended or not child
            else:
                is_whole = False
            if is_whole:
                self._stacks[packed[at:]] = node, is_ended
                self._remembered_bytes += len(packed) - at
        return node

    def _note_callers(self, outer: bytes) -> None:
        """Record the data flow of the user's functions that lead to the outermost module."""
        callers = {key: x for key, _ in _FRAME.iter_unpack(outer) if (x := self._describe(key))}
        if not any(each.function.name == "_wrapped_call_impl" for each in callers.values()):
            for key, each in callers.items():
                if not each.function.package and (found := self._codes.get(key)):
                    note_flow(*found)

    def _child(self, parent: int, described: _Described, place: tuple[int, int]) -> int:
        """The node of a frame under its parent, or 0 if it is new and the table is full."""
        if len(self._nodes) < _MAX_NODES:
            function = self._functions.setdefault(described.function, len(self._functions))
            return self._nodes.setdefault((parent, function, *place), len(self._nodes) + 1)
        node = self._nodes.get((parent, self._functions.get(described.function, -1), *place), 0)
        self.is_full |= not node
        return node

    def _shortened(self, packed: bytes) -> bytes:
        for depth, (key, _) in enumerate(_FRAME.iter_unpack(packed)):
            if (described := self._describe(key)) and not described.function.package:
                return packed[max(0, depth - _LIBRARY_FRAMES_WHEN_SHORT) * _FRAME.size :]
        return packed

    def _describe(self, key: int) -> _Described | None:
        if key not in self._described:
            if not (found := self._codes.get(key)):
                return None
            function = describe_function(*found)
            name = function.package, function.name
            is_endless = bool(function.package and _ENDLESS.search(function.file))
            self._described[key] = _Described(
                weakref.ref(found[0]),
                function,
                is_last=is_endless or name == ("stepwatch", "_on_edge"),
                is_first=name == ("torch", "_worker_loop"),
            )
        return self._described[key]

    def _place(self, key: int, offset: int, described: _Described) -> tuple[int, int] | None:
        """An instruction's line, and the number of the name of what it calls."""
        if (key, offset) not in self._places:
            if not (code := described.code()):
                return None
            callee = ""
            # Taking code apart is slow. Of libraries' calls, only those on a device are told apart.
            if not described.function.package or _may_use_a_device(code):
                if not (found := self._codes.get(key)):
                    return None
                callee = callee_at(code, offset, found[1]) if offset < len(code.co_code) else ""
            self._places[key, offset] = line_at(code, offset), self.name(callee)
        return self._places[key, offset]
