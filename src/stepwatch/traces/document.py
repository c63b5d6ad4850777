"""Finds a trace's list of events in its JSON, and hands it out in batches."""

import re
from collections.abc import Callable, Generator, Iterator
from typing import Generic, TypeVar

import msgspec

from stepwatch.traces.cursor import Cursor, is_strict, is_too_deep, is_utf8
from stepwatch.traces.errors import BeyondLimit, Damage, NoTrace, Unreadable
from stepwatch.traces.repair import Incomplete, Unrepairable

Batch = TypeVar("Batch")

_BETWEEN_EVENTS = re.compile(rb"\}\s*,\s*\{")
_NEXT_EVENT_OR_END = re.compile(rb'\}\s*(?:,\s*\{(?=\s*")|\](?=\s*(?:\}|,\s*"\w+"\s*:)))')
_KEY = re.compile(rb'"((?:[^"\\]|\\.)*)"\s*:')
_HAS_PHASE = re.compile(rb'"ph"\s*:')
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_NEAR_BYTES = 2048  # which hold a key, or the edge between two ordinary events
_MAX_KEYS = 10_000  # of metadata, so that a large JSON object of another kind is given up on
_METADATA = frozenset({"baseTimeNanoseconds", "deviceProperties", "distributedInfo"})
_NEXT_WANTED_KEY = re.compile(rf'"(?=(?:traceEvents|{"|".join(_METADATA)})"\s*:)'.encode())
_SNIFFED_BYTES = 512  # at the start, in which a control character shows a binary file
_FIRST_EVENT_BYTES = 1 << 16  # in which a bare list must show an event, to be taken for a trace


class Document(Generic[Batch]):
    """A trace's JSON, read as batches of events and the metadata around them.

    `decode` gets a JSON list of events, and must raise msgspec.DecodeError if it is none.
    """

    def __init__(
        self,
        chunks: Iterator[bytes],
        decode: Callable[[bytes], Batch],
        damage: Damage,
        batch_bytes: int,
        keeps_all_metadata: bool = False,
    ) -> None:
        self._keeps_all = keeps_all_metadata
        self._cursor = Cursor(chunks, damage)
        self._decode, self._damage, self._batch_bytes = decode, damage, batch_bytes
        self.metadata: dict[str, bytes] = {}  # whole only once the batches are used up

    def batches(self) -> Iterator[Batch]:
        is_object = self._find_events()
        if not (yield from self._events()):
            self._damage.is_cut_short = self._damage.lacks_events = True
            return
        try:
            has_second_list = is_object and self._members()
            self._damage.has_unread_end = has_second_list or bool(self._cursor.peek())
        except Incomplete:
            self._damage.is_cut_short = True
        except (Unrepairable, Unreadable):
            self._damage.has_unread_end = True

    def _find_events(self) -> bool:
        """Move into the list of events. Return whether an object holds it."""
        cursor = self._cursor
        is_binary = _CONTROL.search(cursor.ahead(_SNIFFED_BYTES))
        other = "a binary file" if is_binary else "text that is no JSON"
        try:
            if not cursor.peek():
                if self._damage.is_cut_short or self._damage.is_gzip_damaged:
                    raise Incomplete
                raise Unreadable("is empty. Export the trace again")
            if cursor.accept(b"{"):
                if self._members():
                    return True
                raise NoTrace("JSON with no list of traceEvents")
            if not cursor.accept(b"["):
                raise NoTrace(other)
            if cursor.peek() == b"{" and _HAS_PHASE.search(cursor.ahead(_FIRST_EVENT_BYTES)):
                return False
            if cursor.peek() == b"[" and is_too_deep(cursor.ahead(_FIRST_EVENT_BYTES)):
                cursor.take_value()  # says so, if it is
            raise NoTrace(other if is_binary else "a list of something other than events")
        except Unrepairable:
            raise NoTrace(other) from None
        except Incomplete:
            state = "damaged" if self._damage.is_gzip_damaged else "cut short"
            raise Unreadable(
                f"is {state} before its first event. Copy or export it again"
            ) from None

    def _members(self) -> bool:
        """Read metadata up to the events, or to the object's end. Return whether there are any."""
        cursor = self._cursor
        for _ in range(_MAX_KEYS):
            while cursor.accept(b","):
                pass
            if cursor.accept(b"}"):
                return False
            try:
                if self._member():
                    return True
            except Unrepairable:  # add_metadata() writes whatever it is given
                if not cursor.seek(_NEXT_WANTED_KEY):
                    raise
                self._damage.repaired += 1
                self._damage.repairs.add("an entry of metadata, which was left out")
        raise BeyondLimit(f"more than {_MAX_KEYS:,} keys before any traceEvents")

    def _member(self) -> bool:
        cursor = self._cursor
        near = cursor.ahead(_NEAR_BYTES)
        if not (key := _KEY.match(near)):
            raise Incomplete if len(near) < _NEAR_BYTES and b":" not in near else Unrepairable
        cursor.advance(key.end())
        name = key[1].decode(errors="replace")
        if name == "traceEvents" and cursor.accept(b"["):
            return True
        cursor.peek()
        value = cursor.take_value()
        if cursor.peek() not in b",}":
            raise Unrepairable
        if name in _METADATA or self._keeps_all:
            self.metadata[name] = value
        return False

    def _events(self) -> Generator[Batch, None, bool]:
        """Yield the batches of the list of events. Return whether the list was closed."""
        while True:
            if (batch := self._at_once()) is not None:
                yield batch
                continue
            events: list[bytes] = []
            is_closed = self._one_by_one(events)
            if events:
                yield self._decode(b"[%b]" % b",".join(events))
            if is_closed is not None:
                return is_closed

    def _at_once(self) -> Batch | None:
        """A whole batch, cut where two events seem to meet. A decode that succeeds proves it."""
        self._cursor.accept(b",")
        text = self._cursor.ahead(self._batch_bytes)
        for near in (_NEAR_BYTES, len(text)):
            if cuts := list(_BETWEEN_EVENTS.finditer(text, max(0, len(text) - near))):
                break
        else:
            return None
        text = text[: cuts[-1].start() + 1]
        if not is_utf8(text) or is_too_deep(text):
            return None
        try:
            batch = self._decode(b"[%b]" % text)
        except (msgspec.DecodeError, RecursionError):
            return None
        self._cursor.advance(len(text))
        return batch

    def _one_by_one(self, events: list[bytes]) -> bool | None:
        """Take a batch's worth. If the list ends in it, return whether it was closed."""
        cursor = self._cursor
        until = cursor.offset + self._batch_bytes
        while cursor.offset < until:
            if cursor.accept(b"]"):
                return True
            if cursor.accept(b","):
                continue
            near = cursor.ahead(_NEAR_BYTES)
            if (cut := _BETWEEN_EVENTS.search(near)) and is_strict(near[: cut.start() + 1]):
                events.append(near[: cut.start() + 1])
                cursor.advance(cut.end() - 1)
                continue
            try:
                if near[:1] in (b"}", b":"):
                    raise Unrepairable
                events.append(cursor.take_value())
            except Incomplete:
                return False
            except Unrepairable:
                if not cursor.seek(_NEXT_EVENT_OR_END):
                    return False
                self._damage.skipped += 1
        return None
