"""Ranks in the terminal: a distribution and its outliers, never a row each."""

from collections.abc import Iterator

from rich.text import Text

from stepwatch._units import duration
from stepwatch.analysis.run_report import Outlier, Quantiles, RunReport
from stepwatch.render.layout import Layout

_SHOWN = 5


def rank_spread(report: RunReport, layout: Layout) -> Iterator[Text]:
    if not (spread := report.rank_spread):
        return

    def row(label: str, of: Quantiles) -> list[str]:
        return [label, *map(duration, (of.min, of.median, of.p95, of.max))]

    titles = ["A step, across ranks", "Least", "Median", "p95", "Most"]
    yield from layout.table(titles, [row("work", spread.work_s), row("waiting", spread.sync_s)])
    yield from rank_table("Ranks with the most work", spread.outliers[:_SHOWN], layout)
    yield from layout.more(len(spread.outliers) - _SHOWN)


def rank_table(title: str, ranks: list[Outlier], layout: Layout) -> Iterator[Text]:
    cells = [[f"{x.rank} on {x.host}", duration(x.work_s), duration(x.sync_s)] for x in ranks]
    return layout.table([title, "Work", "Waiting"], cells)
