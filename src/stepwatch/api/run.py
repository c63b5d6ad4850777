"""`stepwatch.load()`, which opens a run folder from Python."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from stepwatch.system.package import stable_name

if TYPE_CHECKING:
    from stepwatch.api.reports import Report

_Location = str | os.PathLike[str]


@stable_name
class Run:
    """A run folder, finished or not. Made by `load()`."""

    def __init__(self, path: _Location, *others: _Location) -> None:
        from stepwatch.loading.folders import local_run_folder  # the reading side

        self._folders = [local_run_folder(each) for each in (path, *others)]
        self.path: Path = self._folders[0]

    def report(self, stage: str | None = None) -> Report:
        """Read the folder as it is now, and analyse it, or just one stage of a trainer's."""
        from stepwatch.api.reports import report_on  # the reading side

        return report_on(self._folders, stage=stage)

    def __repr__(self) -> str:
        return f"stepwatch.load({', '.join(repr(str(each)) for each in self._folders)})"


@stable_name
def load(path: _Location, *others: _Location) -> Run:
    """Open a run folder, or those of one job's nodes. Raise ValueError if one is no run.

    A URL is downloaded now.
    """
    return Run(path, *others)
