"""Lines of 80 columns, in an encoding that the terminal has."""

from collections.abc import Iterator
from typing import Final

from rich.console import Console
from rich.text import Text

from stepwatch.render.text import plain

WIDTH: Final = 80
LABEL_WIDTH: Final = 11


class Layout:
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
