"""Gives each distinct stack a number, as a node in a tree of frames."""

import re
import weakref
from types import CodeType
from typing import Any

from stepwatch.record.accelerator import initialised_check
from stepwatch.record.code_facts import callee_at, describe_function, forget_code, line_at
from stepwatch.store.records import Function, Stacks, storable
from stepwatch.store.samples import COPYING_CALLS, NODE, READING_CALLS

Codes = dict[int, tuple[CodeType, dict[str, Any]]]

# Compilers and imports have so many stacks that theirs would fill the table. They end here.
_ENDLESS = re.compile(r"convert_frame\.py$|compile_fx\.py$|^<frozen importlib")
_LIBRARY_FRAMES_WHEN_SHORT = 3
_MAX_NODES = 30_000
_MAX_NAMES = 30_000
_MAX_REMEMBERED = 4096


def _may_use_a_device(code: CodeType) -> bool:
    if (COPYING_CALLS | READING_CALLS).isdisjoint(code.co_names):
        return False
    is_initialised = initialised_check()
    return bool(is_initialised and is_initialised())


class StackTable:
    def __init__(self) -> None:
        self._functions: dict[Function, int] = {}
        self._nodes: dict[tuple[int, int, int, int], int] = {}
        self._names: dict[str, int] = {}
        self._codes: Codes = {}
        # Weak, since Dynamo frees a compiled graph when its code goes.
        self._described: dict[int, tuple[weakref.ref[CodeType], Function]] = {}
        self._places: dict[tuple[int, int, bool], tuple[int, int]] = {}
        self._stacks: dict[bytes, int] = {}
        self.is_full = False

    def use_codes(self, codes: Codes) -> None:
        """Give the code of the stacks that will be numbered next, and afterwards none."""
        self._codes = codes
        forget_code()
        has_stale_id = any(
            key in self._described and self._described[key][0]() is not code
            for key, (code, _) in codes.items()
        )
        if has_stale_id or len(self._places) > 4 * _MAX_REMEMBERED:
            self._described, self._places, self._stacks = {}, {}, {}
        if len(self._stacks) > _MAX_REMEMBERED:
            self._stacks = {}

    def number(self, packed: bytes) -> int:
        if packed not in self._stacks:
            self._stacks[packed] = self._add(memoryview(packed).cast("q").tolist())
        return self._stacks[packed]

    def name(self, text: str | None) -> int:
        if not text or (text not in self._names and len(self._names) >= _MAX_NAMES):
            return 0
        return self._names.setdefault(text, len(self._names) + 1)

    def innermost_name(self, packed: bytes) -> str:
        return self._codes[memoryview(packed).cast("q")[0]][0].co_name

    def since(self, sent: tuple[int, int, int]) -> tuple[Stacks | None, tuple[int, int, int]]:
        """What was added after the sizes in `sent`, and the sizes now."""
        sizes = len(self._functions), len(self._nodes), len(self._names)
        if sizes == sent:
            return None, sizes
        nodes = b"".join(NODE.pack(*node) for node in list(self._nodes)[sent[1] :])
        names = [storable(name) for name in list(self._names)[sent[2] :]]
        return Stacks(list(self._functions)[sent[0] :], nodes, names), sizes

    def _add(self, words: list[int]) -> int:
        frames: list[tuple[Function, tuple[int, int]]] = []  # the innermost first
        for key, offset in zip(words[::2], words[1::2], strict=True):
            function = self._describe(key)
            is_marking = (function.package, function.name) == ("stepwatch", "_on_edge")
            if is_marking or (function.package and _ENDLESS.search(function.file)):
                frames.clear()
            if function.package != "stepwatch":
                frames.append((function, self._place(key, offset, function, not frames)))
            if (function.package, function.name) == ("torch", "_worker_loop"):
                break  # a forked worker still has its parent's frames
        if len(self._nodes) > _MAX_NODES * 2 // 3:  # the rest is kept for the user's frames
            own_at = next((at for at, (each, _) in enumerate(frames) if not each.package), 0)
            del frames[: max(0, own_at - _LIBRARY_FRAMES_WHEN_SHORT)]
        node = 0
        for function, place in reversed(frames):
            is_full = len(self._nodes) >= _MAX_NODES
            if not is_full:
                self._functions.setdefault(function, len(self._functions))
            child = (node, self._functions.get(function, -1), *place)
            if is_full and child not in self._nodes:
                self.is_full = True
                break
            node = self._nodes.setdefault(child, len(self._nodes) + 1)
        return node

    def _describe(self, key: int) -> Function:
        if key not in self._described:
            code, names = self._codes[key]
            self._described[key] = weakref.ref(code), describe_function(code, names)
        return self._described[key][1]

    def _place(
        self, key: int, offset: int, function: Function, is_innermost: bool
    ) -> tuple[int, int]:
        place = key, offset, is_innermost
        if place not in self._places:
            code, names = self._codes[key]
            # Taking code apart is slow. Of libraries' calls, only those on a device are told apart.
            is_telling = not function.package or _may_use_a_device(code)
            callee = callee_at(code, offset, names) if is_innermost and is_telling else ""
            self._places[place] = line_at(code, offset), self.name(callee)
        return self._places[place]
