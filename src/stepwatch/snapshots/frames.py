"""Reads a snapshot's stacks. Most are never looked at, so each is read when it is asked for."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from stepwatch.snapshots.contents import Frames
from stepwatch.snapshots.errors import damaged

_Frame = TypeVar("_Frame")
_Stack = TypeVar("_Stack")

_MAX_TEXT = 1000  # characters. A template's name can be far longer, and is matched many times


class StoredFrame(NamedTuple):
    """One frame of a stack, in Python or in C++."""

    function: str
    file: str
    line: int


class FrameReader(Generic[_Frame, _Stack]):
    """Makes something of each frame and of each stack, once, however often they are shared.

    They are known by identity, so the snapshot must outlive this.
    """

    def __init__(
        self, of_frame: Callable[[StoredFrame], _Frame], of_stack: Callable[[list[_Frame]], _Stack]
    ) -> None:
        self._of_frame, self._of_stack = of_frame, of_stack
        self._frames: dict[int, _Frame] = {}
        self._by_list: dict[int, _Stack] = {}
        self._by_frames: dict[tuple[int, ...], _Stack] = {}

    def __call__(self, frames: Frames) -> _Stack:
        """What was made of these frames, which have the innermost first. Raises BadSnapshot."""
        if id(frames) not in self._by_list:
            if not isinstance(frames, list | None):
                raise damaged("a damaged snapshot, with frames that are no list")
            # torch shares the frames, but makes a list for nearly every entry.
            key = tuple(map(id, frames or ()))
            if key not in self._by_frames:
                self._by_frames[key] = self._of_stack([self._frame(x) for x in frames or ()])
            self._by_list[id(frames)] = self._by_frames[key]
        return self._by_list[id(frames)]

    def _frame(self, frame: Any) -> _Frame:
        if id(frame) not in self._frames:
            match frame:
                case {"name": str(function), "filename": str(file), "line": int(line)}:
                    stored = StoredFrame(function[:_MAX_TEXT], file[-_MAX_TEXT:], int(line))
                    self._frames[id(frame)] = self._of_frame(stored)
                case _:
                    raise damaged("a damaged snapshot, with a frame that has no name, file or line")
        return self._frames[id(frame)]
