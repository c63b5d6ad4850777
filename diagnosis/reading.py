"""Reads a case's run folder: stepwatch's report, and the emulator's truth beside it."""

import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from cases import HERE, Case
from scoring import Observation, Report
from suites import NO_NVML, Suite

import stepwatch
from stepwatch.loading.runs import open_run

sys.path.append(str(HERE.parent / "emulator"))
from truth import read_truth


class RunFailed(Exception):
    """A script did not run as it should, so there is nothing to score."""


@dataclass(frozen=True)
class Run:
    suite: Suite
    case: Case
    folder: Path
    twin: bool = False

    @property
    def environment(self) -> tuple[tuple[str, str], ...]:
        return self.case.fixed_environment if self.twin else self.case.environment

    @property
    def hangs(self) -> bool:
        return self.case.hangs and not self.twin

    @property
    def truth_folder(self) -> Path:
        return self.folder / "truth"


def report_so_far(folder: Path) -> Report | None:
    """None until there is a run to read."""
    try:
        report: Report = stepwatch.load(folder).report().to_dict()
    except ValueError:
        return None
    return report


def observe(run: Run) -> Observation:
    name = run.folder.name
    try:
        report: Report = stepwatch.load(run.folder).report().to_dict()
    except ValueError as error:
        raise RunFailed(f"{name} can't be read: {error}") from error
    # A hang is read while it lasts, or for a rescoring, after it was killed.
    if report["status"] not in (("running", "killed") if run.hangs else ("complete",)):
        raise RunFailed(f"{name} has status {report['status']}")
    if report["ranks"] != run.case.ranks:
        raise RunFailed(f"{name} recorded {report['ranks']} of {run.case.ranks} ranks")
    if not report["loop_s"]:
        raise RunFailed(f"{name} recorded no training loop")
    if not run.suite.emulated:
        return Observation(report)
    is_shared = float(dict(run.environment).get("EMULATED_OTHER_PROCESS", 0)) > 0
    return Observation(report, true_busy_share(run), is_shared or NO_NVML in run.environment)


def true_busy_share(run: Run) -> float:
    """The mean over ranks, each from its first loop's start to its last one's end."""
    truth = read_truth(run.truth_folder)
    main_stage = next(iter(open_run([run.folder]).stages.values()))
    spans: dict[int, list[int]] = {}
    for each, device in zip(main_stage.ranks.loops, main_stage.devices, strict=True):
        rank = each.process.info.rank
        if rank not in truth:
            raise RunFailed(f"{run.folder.name} has no truth for rank {rank}")
        start_ns, wall_s = each.loop.start_ns, (device or each).loop.wall_s
        spans.setdefault(rank, []).extend([start_ns, start_ns + round(wall_s * 1e9)])
    return mean(truth[rank].shares(min(ends), max(ends)).busy for rank, ends in spans.items())
