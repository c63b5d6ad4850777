"""A report on traces as Python users get it."""

from typing import TYPE_CHECKING, Any

from stepwatch._errors import InputError
from stepwatch._shown import Shown
from stepwatch.analysis.traces import tables
from stepwatch.analysis.traces.report import TraceReport
from stepwatch.analysis.traces.totals import total_of
from stepwatch.render.traces import as_text

if TYPE_CHECKING:
    from stepwatch.analysis.views.view import View


class TracesReport(Shown, TraceReport, frozen=True, kw_only=True, dict=True):
    """Its attributes are the keys of `stepwatch report --json`."""

    def table(self, name: str) -> dict[str, Any]:
        """One of the report's lists as columns, with the file and rank of each row."""
        if name not in tables.NAMES:
            raise InputError(f"there is no table {name!r}. Give one of {', '.join(tables.NAMES)}")
        return tables.of_report(self, name)

    def __str__(self) -> str:
        return as_text(self, total_of(self.traces))

    def _page(self, view: "View | None") -> str:
        from stepwatch.render.page import trace_page

        return trace_page(self, total_of(self.traces), view)
