"""Lays out the terminal's text: 80 columns, wrapped lines and tables, in the stream's encoding."""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import Final, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from stepwatch.render.columns import padded
from stepwatch.system.text import plain

WIDTH: Final = 80  # columns, which any terminal or log has
LABEL_WIDTH: Final = 11  # columns, which hold the longest label, "Peak memory"
ROWS: Final = 10  # in a table, unless `--rows` says otherwise
_MIN_NAME_WIDTH = 8  # columns that a table's names keep, even if the line grows too long


class Layout:
    """Makes the lines of a report, with users' text made safe for the terminal."""

    def __init__(self, console: Console, encoding: str) -> None:
        self._console, self._encoding = console, encoding
        self.block = "█" if encoding.lower().startswith("utf") else "#"

    def safe(self, text: str) -> str:
        return plain(text).encode(self._encoding, "backslashreplace").decode(self._encoding)

    def wrapped(self, prefix: Text, text: str, style: str = "") -> Iterator[Text]:
        indent = Text(" " * len(prefix))
        for line in Text(self.safe(text)).wrap(self._console, WIDTH - len(prefix)):
            line.stylize(style)
            yield prefix + line
            prefix = indent

    def labelled(self, label: str, text: str) -> Iterator[Text]:
        return self.wrapped(Text.assemble((label.ljust(LABEL_WIDTH), "bold"), " "), text)

    def notes(self, notes: list[str]) -> Iterator[Text]:
        if notes:
            yield Text("Notes", "bold")
        for note in notes:
            yield from self.wrapped(Text("- "), note)

    def more(self, count: int, flag: str = "--json") -> Iterator[Text]:
        if count > 0:
            yield Text(f"... and {count:,} more, which {flag} lists")

    def table(self, titles: list[str], rows: list[list[str]], left: int = 1) -> Iterator[Text]:
        """A table whose first column is made safe, and takes the room that the others leave."""
        if not rows:
            return
        widths = [2 + max(map(cell_len, column)) for column in zip(titles, *rows, strict=True)][1:]
        for index, (name, *cells) in enumerate([titles, *rows]):
            line = padded(self.safe(name), max(_MIN_NAME_WIDTH, WIDTH - sum(widths)))
            for at, (cell, width) in enumerate(zip(cells, widths, strict=True), 1):
                line += "  " + padded(cell, width - 2) if at < left else cell.rjust(width)
            yield Text(line, "" if index else "bold")


def page(
    sections: Callable[[Layout], Iterable[Iterable[Text]]], for_stream: TextIO | None = None
) -> str:
    """Sections as one text, in the stream's encoding and in colour if that is a terminal.

    Nothing is written to the stream.
    """
    encoding = getattr(for_stream, "encoding", None) or "utf-8"
    written = io.StringIO()
    console = Console(
        file=written,
        width=WIDTH,
        highlight=False,
        force_jupyter=False,
        force_terminal=bool(for_stream and for_stream.isatty()),
    )
    lines = spaced(sections(Layout(console, encoding)))
    console.print(Text("\n").join(lines), no_wrap=True, overflow="ignore", crop=False)
    return written.getvalue().removesuffix("\n")


def spaced(sections: Iterable[Iterable[Text]]) -> list[Text]:
    """The lines of these sections, with an empty line between each two that hold any."""
    lines: list[Text] = []
    for section in filter(None, map(list, sections)):
        lines += [Text(), *section]
    for line in lines:
        line.rstrip()
    return lines[1:]
