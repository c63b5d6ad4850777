"""The Trace Event format, which Perfetto and chrome://tracing open."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from json import dumps

from stepwatch.analysis.views.lanes import Gauge, Group, Slice
from stepwatch.store.records import storable

_MAX_OVERLAP = 32  # rows for one lane, which bounds the work on a trace with broken times
_EVENTS_A_WRITE = 4096  # so that a large export is neither held whole nor written line by line
_FIRST_TID = 1_000_000  # beyond any pid here. Perfetto takes a thread with its pid for the main one
_CACHED_NAMES = 4096  # most events share a few names, whose JSON is then made once


def chrome_trace(groups: Iterable[Group]) -> Iterator[str]:
    """The file's text in pieces. Times are microseconds after the groups' common origin."""
    yield '{"displayTimeUnit":"ms","traceEvents":[\n'
    events, separator = chain.from_iterable(map(_Writer().events, groups)), ""
    while batch := list(islice(events, _EVENTS_A_WRITE)):
        yield separator + ",\n".join(batch)
        separator = ",\n"
    yield "\n]}\n"


@lru_cache(_CACHED_NAMES)
def _text(name: str) -> str:
    return dumps(storable(name))


def _time(ns: int) -> str:
    return "%d.%03d" % divmod(max(0, ns), 1000)  # noqa: UP031


class _Writer:
    """Turns groups into events, and numbers their processes, threads and launches."""

    def __init__(self) -> None:
        self._pids: dict[str, int] = {}
        self._tids: dict[tuple[int, str], int] = {}
        self._links: dict[int, int] = {}
        self._link_count = 0
        self._due: list[str] = []  # names, which only what holds an event is given

    def events(self, group: Group) -> Iterator[str]:
        for track in group.tracks:
            if isinstance(track, Gauge):
                for ns, value in track.points:
                    pid = self._pid(group.title)
                    yield from self._take_due()
                    yield (
                        f'{{"ph":"C","name":{_text(track.title)},"pid":{pid},"tid":0,'
                        f'"ts":{_time(ns + group.shift_ns)},"args":{{"value":{dumps(value)}}}}}'
                    )
                continue
            for row, each in _nested(track.slices):
                pid = self._pid(group.title)
                tid = self._tid(pid, track.title + f" ({row + 1})" * bool(row))
                yield from self._take_due()
                yield from self._slice(each, f'"pid":{pid},"tid":{tid}', group.shift_ns)

    def _slice(self, each: Slice, place: str, shift_ns: int) -> Iterator[str]:
        place += f',"ts":{_time(each.start_ns + shift_ns)}'
        details = f',"args":{dumps(each.details)}' if each.details else ""
        yield (
            f'{{"ph":"X","name":{_text(each.name)},"cat":{_text(each.category)},{place},'
            f'"dur":{_time(each.end_ns - each.start_ns)}{details}}}'
        )
        if each.leads_to:
            self._links[each.leads_to] = self._link_count = self._link_count + 1
            yield f'{{"ph":"s","name":"launch","cat":"launch","id":{self._link_count},{place}}}'
        elif link := self._links.pop(each.comes_from, None):
            yield f'{{"ph":"f","bp":"e","name":"launch","cat":"launch","id":{link},{place}}}'

    def _pid(self, title: str) -> int:
        if title not in self._pids:
            pid = self._pids[title] = len(self._pids) + 1
            self._name("process", pid, 0, title, pid)
        return self._pids[title]

    def _tid(self, pid: int, title: str) -> int:
        if (pid, title) not in self._tids:
            tid = self._tids[pid, title] = _FIRST_TID + len(self._tids)
            self._name("thread", pid, tid, title, tid)
        return self._tids[pid, title]

    def _name(self, kind: str, pid: int, tid: int, title: str, order: int) -> None:
        start = f'{{"ph":"M","pid":{pid},"tid":{tid},"ts":0,"name":"{kind}_'
        self._due += [
            f'{start}name","args":{{"name":{_text(title)}}}}}',
            f'{start}sort_index","args":{{"sort_index":{order}}}}}',
        ]

    def _take_due(self) -> list[str]:
        due, self._due = self._due, []
        return due


def _nested(slices: Iterable[Slice]) -> Iterator[tuple[int, Slice]]:
    """Each slice with its row. Viewers drop one that overlaps another in part, so it moves down."""
    rows: list[list[int]] = []  # the ends of each one's open slices
    for each in slices:
        for number in range(_MAX_OVERLAP):
            if number == len(rows):
                rows.append([])
            ends = rows[number]
            while ends and ends[-1] <= each.start_ns:
                ends.pop()
            if not ends or each.end_ns <= ends[-1]:
                break
        ends.append(each.end_ns)
        yield number, each
