"""What `stepwatch run` does once its command has ended: the record of that, and the report."""

import shutil
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stepwatch.record.identity import is_rank_0
from stepwatch.record.memory.host import OomKillCounter
from stepwatch.render.files import write_text
from stepwatch.store.folder import PAGE_NAME, end_launch, wait_for_launches
from stepwatch.store.liveness import INTERRUPTING
from stepwatch.store.records import Launch, Outcome
from stepwatch.system.stderr import say, write_stderr

if TYPE_CHECKING:
    from stepwatch.analysis.schema.run import RunReport
    from stepwatch.record.lifecycle.upload import Upload


@dataclass(frozen=True)
class ExitStatus:
    """How the command ended."""

    exit_code: int  # negative for a signal
    was_signalled: bool = False  # to stop, whether or not the command did

    @property
    def outcome(self) -> Outcome:
        if self.exit_code < 0:
            return "interrupted" if -self.exit_code in INTERRUPTING else "failed"
        return "interrupted" if self.was_signalled else "failed" if self.exit_code else "complete"


@dataclass(frozen=True)
class LaunchedRun:
    """A run that `stepwatch run` has started, and that it has to close."""

    launch: Launch
    launch_file: Path
    upload: "Upload | None"
    quiet: bool
    oom_kills: OomKillCounter = field(default_factory=OomKillCounter)

    def close(self, status: ExitStatus | None) -> None:
        """Record the end, write the page, finish the upload and print the report.

        With no exit status, the report goes by what the processes wrote.
        """
        kills = None if status and status.outcome == "complete" else self.oom_kills.read()
        if not status and kills and kills.in_cgroup:  # older kernels don't say how it ended
            status = ExitStatus(-signal.SIGKILL)
        if status:
            end_launch(self.launch_file, self.launch, status.outcome, status.exit_code, kills)
        folder, upload = self.launch_file.parent, self.upload
        report, has_page = self._write_page(folder) if is_rank_0() else (None, False)
        is_uploaded = upload and upload.finish()
        if report and not self.quiet:
            _print_report(report, has_page, upload.shown if upload and is_uploaded else None)
        if is_uploaded:
            shutil.rmtree(folder, ignore_errors=True)

    def _write_page(self, folder: Path) -> "tuple[RunReport | None, bool]":
        """Write the page. Return the report, and whether the page was written."""
        report = None
        try:
            # At the top, the reading side would hold up the command's start.
            from stepwatch.analysis.views.run import views_of
            from stepwatch.loading.runs import open_run
            from stepwatch.render.page import run_page

            wait_for_launches(folder, but=self.launch_file)
            report = (opened := open_run([folder])).report()
            write_text(
                str(folder / PAGE_NAME),
                [run_page(report, views_of(opened.run, opened.stages, report))],
            )
        except Exception as error:
            # A process that can't write there has said so.
            was_told = opened.run.has_stopped_early if report else not folder.exists()
            if not (self.quiet and was_told):
                say(f"no {'page' if report else 'report'}: {error}.")
            return report, False
        return report, True


def _print_report(report: "RunReport", has_page: bool, url: str | None) -> None:
    try:
        from stepwatch.render.terminal.run import run_text  # as in `_write_page`

        report = replace(report, run=replace(report.run, path=url or report.run.path))
        write_stderr(f"\n{run_text(report, sys.stderr, has_page=has_page)}\n")
    except Exception as error:
        say(f"no report: {error}.")
