"""The terminal's table of the hottest lines. A figure beside a line is that line's own."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from stepwatch.analysis.naming import located, place_of
from stepwatch.analysis.schema.parts import HotLine, WorkerLine
from stepwatch.analysis.schema.run import RunReport, is_on_device
from stepwatch.render.columns import fitted, padded
from stepwatch.render.terminal.layout import LABEL_WIDTH, WIDTH, Layout

_FUNCTIONS = 3  # in a phase, which are shown even if they are small
_LINES = 3  # likewise, in a function
_LARGE_SHARE = 0.05  # from which a row is shown beyond those
_HOT_SHARE = 0.02  # of the loop, under which no row is worth its line
_MOSTLY = 0.5  # of a line's time, from which one call is named beside it
_SHARE_WIDTH = 6  # columns, for "100%" and a gap
_MIN_CALL_WIDTH = 18  # columns that the main call keeps, however long the places are
_FILE_WIDTH = 30  # columns at most for the file, in a place that has to be cut


class HotRow(NamedTuple):
    """One row of the table: a line or a function, its share, and its main call."""

    place: str
    share: float
    calls: Sequence[str] = ()  # ways to say it, the fullest first


def hottest_lines(report: RunReport, layout: Layout) -> Iterator[Text]:
    phases = {x: _rows([each for each in report.lines if each.phase == x]) for x in report.phases}
    title = f"Hottest lines{' on the host' * is_on_device(report)}"
    yield from _table(("Phase", title), phases, layout)
    yield from _table(
        ("Workers", "Hottest lines of their work"), {"": _rows(report.worker_lines)}, layout
    )


def row_of(line: HotLine | WorkerLine, place: str = "") -> HotRow:
    calls = [line.call] if line.call and (line.call_share or 0) >= _MOSTLY else []
    if calls and line.inner_call:
        calls.insert(0, f"{line.call} > {line.inner_call}")
    return HotRow(place or located(line), line.share, calls)


def _rows(lines: Sequence[HotLine | WorkerLine]) -> list[HotRow]:
    """The rows of these lines. A function that is spread over several has a row of its own too."""
    functions: dict[tuple[str, str], list[HotLine | WorkerLine]] = {}
    for line in lines:
        functions.setdefault((line.function, line.file), []).append(line)
    shares = {key: sum(x.share for x in own) for key, own in functions.items()}
    groups: list[list[HotRow]] = []
    for rank, (name, file) in enumerate(sorted(shares, key=lambda key: -shares[key])):
        share, own = shares[name, file], functions[name, file]
        if not _is_shown(share, rank < _FUNCTIONS):
            break
        hot = [x for at, x in enumerate(own) if _is_shown(x.share, at < _LINES)]
        is_whole = hot and share - sum(x.share for x in hot) < _HOT_SHARE
        if is_whole and (len(hot) == 1 or name == "<module>"):
            groups += [[row_of(each)] for each in hot]
        elif hot or name != "<module>" or share >= _LARGE_SHARE:
            below = [row_of(x, f"  {place_of(file, x.line)}") for x in hot]
            groups.append([HotRow(f"{name} ({os.path.basename(file)})", share), *below])
    return [row for group in sorted(groups, key=lambda x: -x[0].share) for row in group]


def _is_shown(share: float, is_among_first: bool) -> bool:
    return share >= (_HOT_SHARE if is_among_first else _LARGE_SHARE)


def _table(
    titles: tuple[str, str], groups: dict[str, list[HotRow]], layout: Layout
) -> Iterator[Text]:
    rows = [row for group in groups.values() for row in group]
    if not rows:
        return
    has_calls = any(row.calls for row in rows)
    label_width = max(LABEL_WIDTH, *(len(label) + 1 for label, group in groups.items() if group))
    room = WIDTH - label_width - _SHARE_WIDTH
    longest = max(cell_len(layout.safe(each)) for each in (titles[1], *(x.place for x in rows)))
    width = min(longest, room - _MIN_CALL_WIDTH - 2) if has_calls else room - 2
    call_width = room - width - 2

    def line(label: str, place: str, call: str, share: str) -> str:
        call = padded(call, call_width) if call_width else ""
        return f"{label:<{label_width}}{padded(place, width)}  {call}{share:>{_SHARE_WIDTH}}"

    yield Text(line(*titles, "Mostly in", "Share"), "bold")
    for label, group in groups.items():
        for index, row in enumerate(group):
            calls = [layout.safe(each) for each in row.calls] or [""]
            calls.append(calls[-1].rpartition(".")[2] if _is_dotted(calls[-1]) else calls[-1])
            call = next((each for each in calls if cell_len(each) <= call_width), calls[-1])
            place = _shortened(layout.safe(row.place), width)
            yield Text(line("" if index else label, place, call, f"{row.share:.0%}"))


def _is_dotted(call: str) -> bool:
    return all(each.isidentifier() for each in call.split("."))


def _shortened(place: str, width: int) -> str:
    """A place cut to a width. The function's name gives way before the file's does."""
    name, bracket, file = place.partition(" (")
    if not bracket or cell_len(place) <= width:
        return place
    file = fitted(file, min(_FILE_WIDTH, width - 2 - min(cell_len(name), width // 3)))
    return f"{fitted(name, width - 2 - cell_len(file))} ({file}"
