"""Mends one JSON value that has the faults which torch itself writes."""

import json
import re

from stepwatch.traces.errors import MAX_DEPTH, too_deep

_FILLER = re.compile(rb"[\s,]*")
_SPACE = re.compile(rb"\s*")
_KEY = re.compile(rb'"((?:[^"\\]|\\.){0,1000})"\s*:\s*', re.DOTALL)
_WORD = re.compile(rb"[-+\w./()#]*")
_LITERAL = re.compile(rb"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?|true|false|null")
_NUMBERS = re.compile(rb"\[(?:(?:0|[1-9]\d*)(?:, ?(?:0|[1-9]\d*))*)?\]")
_ESCAPE_OR_FAULT = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})|(["\\\x00-\x1f])')
_ANOTHER_EVENT = re.compile(rb'(?<!\\)"ph"\s*:')

# A quote ends a string only if what follows it could follow a string there.
_EVENT_KEYS = rb"ph|cat|pid|tid|ts|dur|args|id|id2|s|bp|tts|tdur|cname|sf|scope"
_END_OF_NAME = re.compile(rb'"(?=\s*(?:,\s*"(?:%b)"\s*:|\}\s*(?:,\s*(?:\{|$)|\]|$)))' % _EVENT_KEYS)
_END_OF_MEMBER = re.compile(rb'"(?=\s*(?:,\s*(?:"[^"\n]{0,200}"\s*:|\}|$)|\}\s*(?:[,\]}]|$)))')
_END_OF_ITEM = re.compile(rb'"(?=\s*(?:,\s*(?:["\[{\]\d-]|true|false|null)|\]\s*[,\]}]))')
# As torch lays it out, and as its older versions do.
_NAME_ON_ITS_LINE = re.compile(rb'[^\n]*"(?=,(?:\r?\n\s*"pid"\s*:| "pid": \d+, "tid": \d+,\r?\n))')
_LOOKAHEAD = 256  # bytes after a quote that tell whether it ends a string


class Incomplete(Exception):
    """The text ends before the value does."""


class Unrepairable(Exception):
    """Text that is no JSON, and that no known fault of torch's explains."""


def mend(text: bytes, is_all: bool) -> tuple[bytes, int, set[str]]:
    """The value at the start as strict JSON, its length in `text`, and the faults that it had.

    `is_all` says that the file ends where `text` does.
    """
    mender = _Mender(text)
    try:
        value = mender.value(_END_OF_MEMBER, 1)
    except Unrepairable:
        if len(text) - mender.at < _LOOKAHEAD and not (is_all and b"}" in text[mender.at :]):
            raise Incomplete from None
        raise
    if len(text) - mender.at < _LOOKAHEAD and not is_all:
        raise Incomplete
    return value, mender.at, mender.faults


def _is_escaped(before_a_quote: bytes) -> bool:
    return (len(before_a_quote) - len(before_a_quote.rstrip(b"\\"))) % 2 == 1


class _Mender:
    """A parser that rewrites one faulty JSON value as a strict one, and notes each fault."""

    def __init__(self, text: bytes) -> None:
        self._text = text
        self.at = 0
        self.faults: set[str] = set()

    def value(self, end_of_string: re.Pattern[bytes], depth: int) -> bytes:
        first = self._next()
        if first == b'"':
            return self._string(end_of_string)
        if first not in b"{[":
            return self._word()
        if depth > MAX_DEPTH:
            raise too_deep()
        if numbers := _NUMBERS.match(self._text, self.at):
            self.at = numbers.end()
            return numbers[0]
        self.at += 1
        closer, parts = b"}" if first == b"{" else b"]", list[bytes]()
        while True:
            commas = self._take(_FILLER).count(b",")
            is_done = self._next() == closer
            if commas < (wanted := bool(parts) and not is_done):
                raise Unrepairable
            if commas > wanted:
                self.faults.add("a stray comma")
            if is_done:
                self.at += 1
                return first + b",".join(parts) + closer
            before = self.at
            parts.append(
                self._member(depth) if first == b"{" else self.value(_END_OF_ITEM, depth + 1)
            )
            if self.at == before:
                raise Unrepairable

    def _member(self, depth: int) -> bytes:
        key = _KEY.match(self._text, self.at)
        if not key:
            raise Unrepairable
        self.at = key.end()
        end = _END_OF_NAME if depth == 1 and key[1] == b"name" else _END_OF_MEMBER
        return self._quoted(key[1]) + b":" + self.value(end, depth + 1)

    def _string(self, end_of_string: re.Pattern[bytes]) -> bytes:
        start = self.at + 1
        line = end_of_string is _END_OF_NAME and _NAME_ON_ITS_LINE.match(self._text, start)
        self.at = line.end() if line else self._end_of(end_of_string, start)
        return self._quoted(self._text[start : self.at - 1])

    def _end_of(self, end_of_string: re.Pattern[bytes], start: int) -> int:
        text, seeming_escaped, searched = self._text, None, start
        for end in end_of_string.finditer(text, start):
            if _ANOTHER_EVENT.search(text, searched, end.start()):
                break
            if not _is_escaped(text[start : end.start()]):
                return (
                    seeming_escaped
                    if seeming_escaped and end_of_string is _END_OF_NAME
                    else end.end()
                )
            seeming_escaped, searched = seeming_escaped or end.end(), end.start()
        if not _ANOTHER_EVENT.search(text, searched):
            raise Incomplete
        if not seeming_escaped:
            raise Unrepairable
        return seeming_escaped  # the string ends in a bare backslash

    def _quoted(self, inside: bytes) -> bytes:
        text = inside.decode(errors="replace")
        if text.encode() != inside:
            self.faults.add("invalid UTF-8")
        text = json.loads(f'"{_ESCAPE_OR_FAULT.sub(self._escaped, text)}"')
        whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if whole != text:
            self.faults.add("invalid UTF-8")
        return json.dumps(whole).encode()

    def _escaped(self, match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        names = {'"': "a bare quote", "\\": "a bare backslash"}
        self.faults.add(names.get(match[1], "a control character"))
        return json.dumps(match[1])[1:-1]

    def _word(self) -> bytes:
        word = self._take(_WORD)
        if _LITERAL.fullmatch(word):
            return word
        self._take(_SPACE)
        if self._next() not in b",]}":
            raise Unrepairable
        self.faults.add("a value such as NaN or N/A")
        return b"null"

    def _next(self) -> bytes:
        if self.at >= len(self._text):
            raise Incomplete
        return self._text[self.at : self.at + 1]

    def _take(self, pattern: re.Pattern[bytes]) -> bytes:
        match = pattern.match(self._text, self.at)
        assert match  # each matches the empty string
        self.at = match.end()
        return match[0]
