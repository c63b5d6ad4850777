"""Ranks in the terminal: a distribution and its outliers, never a row each."""

from collections.abc import Iterator

from rich.text import Text

from stepwatch._units import duration
from stepwatch.analysis.run_report import Quantiles, RunReport
from stepwatch.render.layout import Layout

_SHOWN = 5


def rank_spread(report: RunReport, layout: Layout) -> Iterator[Text]:
    if not (spread := report.rank_spread):
        return

    def row(label: str, of: Quantiles) -> list[str]:
        return [label, *map(duration, (of.min, of.median, of.p95, of.max))]

    titles = ["A step, across ranks", "Least", "Median", "p95", "Most"]
    yield from layout.table(titles, [row("work", spread.work_s), row("waiting", spread.sync_s)])
    outliers = [
        [f"{each.rank} on {each.host}", duration(each.work_s), duration(each.sync_s)]
        for each in spread.outliers[:_SHOWN]
    ]
    yield from layout.table(["Ranks with the most work", "Work", "Waiting"], outliers)
    yield from layout.more(len(spread.outliers) - _SHOWN)
