"""A table as CSV, with names escaped so that no spreadsheet runs one as a formula."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from stepwatch.system.text import plain

# Some spreadsheets split at semicolons, and then see a cell that begins after one.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-=+@\uff0b\uff0d\uff1d\uff20])""")
_ROWS_A_WRITE = 4096  # so that a large export is neither held whole nor written line by line


def as_csv(rows: Iterable[Sequence[object]]) -> Iterator[str]:
    remaining = iter(rows)
    while some := list(itertools.islice(remaining, _ROWS_A_WRITE)):
        written = io.StringIO()
        csv.writer(written).writerows(map(_cell, row) for row in some)
        yield written.getvalue()


def _cell(value: object) -> object:
    return _FORMULA.sub(r"\1'", plain(value)) if isinstance(value, str) else value
