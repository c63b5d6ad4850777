"""A report as Python users get it: the figures, and the ways to show them."""

from typing import Any

import msgspec

from stepwatch.analysis.report import RunReport
from stepwatch.render.terminal import as_text


class Report(RunReport, frozen=True, kw_only=True):
    """Its attributes are the keys of `stepwatch report --json`."""

    def to_dict(self) -> dict[str, Any]:
        as_dict: dict[str, Any] = msgspec.to_builtins(self)
        return as_dict

    def __str__(self) -> str:
        return as_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
