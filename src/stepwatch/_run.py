"""Opening a run folder from Python."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepwatch._report import Report


class Run:
    """A run folder, finished or not. Made by `load()`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        from stepwatch.store.reader import check_run

        self.path: Path = check_run(path).absolute()

    def report(self, stage: str | None = None) -> Report:
        """Read the folder as it is now, and analyse it, or just one stage of a trainer's."""
        from stepwatch._report import report_on
        from stepwatch.store.reader import read_run

        return report_on(read_run(self.path), stage=stage)

    def __repr__(self) -> str:
        return f"stepwatch.load({str(self.path)!r})"


def load(path: str | os.PathLike[str]) -> Run:
    """Open a run folder. Raise ValueError if it is not one."""
    return Run(path)
