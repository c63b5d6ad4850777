"""A report on traces as Python users get it."""

from typing import Any

import msgspec

from stepwatch._errors import InputError
from stepwatch.analysis.traces import tables
from stepwatch.analysis.traces.report import TraceReport
from stepwatch.analysis.traces.totals import total_of
from stepwatch.render.traces import as_text


class TracesReport(TraceReport, frozen=True, kw_only=True):
    """Its attributes are the keys of `stepwatch report --json`."""

    @classmethod
    def of(cls, report: TraceReport) -> "TracesReport":
        return cls(**msgspec.structs.asdict(report))

    def table(self, name: str) -> dict[str, Any]:
        """One of the report's lists as columns, with the file and rank of each row."""
        if name not in tables.NAMES:
            raise InputError(f"there is no table {name!r}. Give one of {', '.join(tables.NAMES)}")
        return tables.of_report(self, name)

    def to_dict(self) -> dict[str, Any]:
        as_dict: dict[str, Any] = msgspec.to_builtins(self)
        return as_dict

    def __str__(self) -> str:
        return as_text(self, total_of(self.traces))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
