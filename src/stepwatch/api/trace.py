"""`stepwatch.load_trace()` and `report_traces()`, which open torch.profiler traces from Python."""

from __future__ import annotations

import os
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from stepwatch.system.package import stable_name

if TYPE_CHECKING:
    from stepwatch.api.reports import TracesReport

Table = dict[str, Any]  # by column


@stable_name
class Trace:
    """One trace, held in memory as columns. Made by `load_trace()`.

    Each table is a dict of equally long columns, which pandas' and polars' DataFrame accept.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        from stepwatch.api.loaded_trace import read_one  # the reading side

        self._trace, name = read_one(os.fspath(path))
        self.path: str = name

    def report(self) -> TracesReport:
        return self._trace.report()

    def operators(
        self, by: str = "name", sort_by: str = "total_s", row_limit: int | None = None
    ) -> Table:
        """The operators' totals by "name", "shape", "stack" or "module", sorted by a column."""
        return self._trace.operators(by, sort_by, row_limit)

    def modules(self) -> Table:
        return self._trace.table("modules")

    def kernels(self) -> Table:
        return self._trace.table("kernels")

    def steps(self) -> Table:
        return self._trace.table("steps")

    def host_events(self) -> Table:
        return self._trace.table("host_events")

    def device_events(self) -> Table:
        return self._trace.table("device_events")

    def __getstate__(self) -> dict[str, Any]:
        # The rest is worked out from the columns, by classes that are free to change.
        return {"path": self.path, "_subject": SimpleNamespace(columns=self._trace.data.columns)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from stepwatch.api.loaded_trace import LoadedTrace  # the reading side

        self.path, self._trace = state["path"], LoadedTrace(state["_subject"].columns)

    def __repr__(self) -> str:
        return f"stepwatch.load_trace({self.path!r})"


@stable_name
def load_trace(path: str | os.PathLike[str]) -> Trace:
    """Read one torch.profiler trace, from a path or URL. Raise ValueError if it is not one."""
    return Trace(path)


@stable_name
def report_traces(*paths: str | os.PathLike[str], by: str = "name") -> TracesReport:
    """Report on files, folders, patterns or URLs. Raise ValueError if none holds a trace."""
    from stepwatch.api.loaded_trace import report_on_paths  # the reading side

    return report_on_paths(paths, by)
