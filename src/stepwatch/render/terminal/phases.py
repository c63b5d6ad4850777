"""The table of phases, with a bar for each."""

from collections.abc import Iterator

from rich.text import Text

from stepwatch.analysis.schema.parts import WAITING
from stepwatch.render.colours import PHASE_COLOURS
from stepwatch.render.phases import PhaseTable
from stepwatch.render.terminal.layout import Layout
from stepwatch.system.units import duration, percent

_NAME_WIDTH, _CELL_WIDTH, _BAR_WIDTH = 11, 11, 50


def phase_lines(table: PhaseTable, layout: Layout) -> Iterator[Text]:
    if not table.rows:
        return
    bar_width = _BAR_WIDTH - _CELL_WIDTH * len(table.titles)

    def cells(texts: list[str]) -> str:
        return "".join(text.rjust(_CELL_WIDTH) for text in texts)

    left = f"{'Phase':<{_NAME_WIDTH}}{table.clock:>9}{'Share':>8}  "
    yield Text(left + " " * bar_width + cells(table.titles), "bold")
    for row in table.rows:
        yield Text.assemble(
            f"{row.name:<{_NAME_WIDTH}}{duration(row.seconds):>9}{percent(row.share):>8}  ",
            (
                (layout.block * round(row.share * bar_width)).ljust(bar_width),
                PHASE_COLOURS[row.name],
            ),
            cells(row.cells),
        )
    if table.waited_s is not None:
        yield Text(WAITING.ljust(len(left) + bar_width) + cells(["", duration(table.waited_s)]))
