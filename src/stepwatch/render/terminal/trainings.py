"""The terminal's table of trainings, for a run that trains several models in turn."""

from collections.abc import Iterator
from itertools import islice

from rich.cells import cell_len
from rich.text import Text

from stepwatch.analysis.schema.parts import Training
from stepwatch.analysis.views.trainings import differing_settings, longest
from stepwatch.render.columns import COLUMNS, cell, fitted
from stepwatch.render.terminal.layout import WIDTH, Layout
from stepwatch.render.trainings import settings_in_words, top_finding_of

_KEYS = ("steps", "median_s", "loop_s", "setup_s", "parameters")


def training_table(trainings: list[Training], layout: Layout, limit: int) -> Iterator[Text]:
    """A row for each of the longest. Its finding goes below, as do settings that don't fit."""
    if len(trainings) < 2 or not (numbers := longest(trainings, limit)):
        return
    shown, differing = [trainings[at] for at in numbers], differing_settings(trainings)
    titles = [COLUMNS[key][0] for key in _KEYS]
    figures = [[cell(each, key) for key in _KEYS] for each in shown]
    settings = [layout.safe(settings_in_words(each, differing)) for each in shown]
    indent = len(str(numbers[-1])) + 2
    room = WIDTH - indent - sum(2 + max(map(len, x)) for x in zip(titles, *figures, strict=True))
    are_beside = max(map(cell_len, settings)) <= room
    rows = [
        [f"{number:<{indent}}{text * are_beside}", *cells]
        for number, text, cells in zip(numbers, settings, figures, strict=True)
    ]
    lines = layout.table(["Training", *titles], rows)
    yield from islice(lines, 1)  # the titles
    for line, each, text in zip(lines, shown, settings, strict=True):
        yield line
        for below in filter(None, (text * (not are_beside), top_finding_of(each))):
            yield Text(" " * indent + fitted(below, WIDTH - indent))
    if left_out := len(trainings) - len(shown):
        yield Text(f"... and {left_out:,} more that took no longer, which --rows lists")
