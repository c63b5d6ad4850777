"""The lines of the script around a finding, read when the page is made."""

import ast
import os
import tokenize
import warnings
from typing import NamedTuple

from stepwatch.analysis.schema.parts import Where
from stepwatch.system.secrets import mask_code

_AROUND = 4  # lines on each side of the finding's
_MAX_BYTES = 2_000_000  # a larger file is generated, and slow to parse
_MAX_COLUMNS = 200  # of a line, so that one of data can't bloat the page
_MASKED_COLUMNS = 10 * _MAX_COLUMNS  # so that a secret across the cut is still recognised


class SourceExcerpt(NamedTuple):
    """Some numbered lines of the user's source, with secrets masked."""

    lines: list[tuple[int, str]]
    may_have_changed: bool


def source_at(where: Where, started_at: float | None) -> SourceExcerpt | None:
    """The lines around a place, or None unless that function is still there.

    A run folder from elsewhere may name any file.
    """
    try:
        if not (where.file.endswith(".py") and os.path.isfile(where.file)):
            return None
        if (status := os.stat(where.file)).st_size > _MAX_BYTES:
            return None
        with tokenize.open(where.file) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text := file.read())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
    lines = text.removesuffix("\n").split("\n")
    if not (0 < where.line <= len(lines) and _holds(tree, where)):
        return None
    numbers = range(max(1, where.line - _AROUND), min(len(lines), where.line + _AROUND) + 1)
    shown = [mask_code(lines[at - 1][:_MASKED_COLUMNS]).expandtabs(4) for at in numbers]
    used = [at for at, line in enumerate(shown) if line.strip()] or [0]
    indent = min(len(shown[at]) - len(shown[at].lstrip()) for at in used)
    return SourceExcerpt(
        [(numbers[at], shown[at][indent:][:_MAX_COLUMNS]) for at in range(used[0], used[-1] + 1)],
        may_have_changed=started_at is None or status.st_mtime > started_at,
    )


def _holds(tree: ast.Module, where: Where) -> bool:
    return where.function.startswith("<") or any(
        isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        and node.name == where.function
        and min(x.lineno for x in (node, *node.decorator_list)) <= where.line
        and where.line <= (node.end_lineno or 0)
        for node in ast.walk(tree)
    )
