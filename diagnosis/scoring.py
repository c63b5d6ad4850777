"""Scores reports against the expected answers. Nothing here runs a script or reads a file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from cases import Case

Report = dict[str, Any]
Finding = dict[str, Any]

ALARM_SHARE = 0.15
KIND_TARGET = 0.95
FUNCTION_TARGET = 0.90
RANK_TARGET = 0.95
MEDIAN_ERROR_POINTS = 5.0
NINE_IN_TEN_ERROR_POINTS = 10.0


def top_finding(report: Report) -> Finding:
    """The report's first finding, or an empty one."""
    return report["findings"][0] if report["findings"] else {}


def function_of(finding: Finding) -> str | None:
    return (finding.get("where") or {}).get("function")


def alarms(report: Report) -> list[Finding]:
    """Findings that claim a large saving, or that put no figure on it."""
    return [
        f
        for f in report["findings"]
        if f["saving_share"] is None or f["saving_share"] >= ALARM_SHARE
    ]


def healthy_alarms(report: Report) -> list[Finding]:
    """The alarms, and any straggler however small: in a healthy run no rank is to blame."""
    large = alarms(report)
    return [f for f in report["findings"] if f in large or f["kind"] == "straggler"]


@dataclass(frozen=True)
class Result:
    """A case's reports. Each score has an entry per run, and is empty where it does not apply."""

    case: Case
    runs: Sequence[Report]
    twins: Sequence[Report] = ()

    @property
    def measured_saving(self) -> float | None:
        if not (self.case.saves_time and self.twins):
            return None
        # A shared machine has slow spells of seconds, which the fastest repeat is least hit by.
        fault_s, twin_s = (min(x["loop_s"] for x in runs) for runs in (self.runs, self.twins))
        return 1 - float(twin_s / fault_s)

    @property
    def right_kind(self) -> list[bool]:
        fault = self.case.fault
        return [top_finding(run).get("kind") == fault.kind for run in self.runs] if fault else []

    @property
    def right_function(self) -> list[bool]:
        fault = self.case.fault
        if fault is None or fault.function is None:
            return []
        return [function_of(top_finding(run)) == fault.function for run in self.runs]

    @property
    def right_rank(self) -> list[bool]:
        """A report with no finding is a miss, even where no rank is to be named."""
        fault = self.case.fault
        if fault is None or fault.rank is None:
            return []
        expected = None if fault.rank == "moving" else fault.rank
        return [bool(top) and top["rank"] == expected for top in map(top_finding, self.runs)]

    @property
    def second_found(self) -> list[bool]:
        second = self.case.second
        if second is None:
            return []
        return [
            any(
                f["kind"] == second.kind and second.function in (None, function_of(f))
                for f in run["findings"]
            )
            for run in self.runs
        ]

    @property
    def errors(self) -> list[float]:
        """Errors of the top finding's saving, in points. No prediction counts as one of zero."""
        measured = self.measured_saving
        if measured is None:
            return []
        predicted = (top_finding(run).get("saving_share") or 0.0 for run in self.runs)
        return [100 * abs(share - measured) for share in predicted]

    @property
    def false_alarms(self) -> list[bool]:
        return [] if self.case.fault else [bool(healthy_alarms(run)) for run in self.runs]

    @property
    def twin_alarms(self) -> list[bool]:
        fault = self.case.fault
        if fault is None:
            return []
        return [any(f["kind"] == fault.kind for f in alarms(twin)) for twin in self.twins]


@dataclass(frozen=True)
class Figure:
    text: str
    # None for a figure that has no target.
    met: bool | None = None


def summarise(results: Sequence[Result]) -> list[Figure]:
    """The suite's figures, leaving out those that the chosen cases give no data for."""
    figures = []
    for label, hits, target in (
        ("top finding's kind", [hit for r in results for hit in r.right_kind], KIND_TARGET),
        ("right function", [hit for r in results for hit in r.right_function], FUNCTION_TARGET),
        ("right rank", [hit for r in results for hit in r.right_rank], RANK_TARGET),
    ):
        if hits:
            share = sum(hits) / len(hits)
            figures.append(
                Figure(
                    f"{label}: {_count(hits)}, {share:.1%} (target >= {target:.0%})",
                    share >= target,
                )
            )
    if healthy := [alarm for r in results for alarm in r.false_alarms]:
        figures.append(Figure(f"false alarms: {_count(healthy)} (target 0)", not any(healthy)))
    if errors := sorted(error for r in results for error in r.errors):
        for label, error, limit in (
            ("median", median(errors), MEDIAN_ERROR_POINTS),
            ("nine in ten", errors[math.ceil(len(errors) * 9 / 10) - 1], NINE_IN_TEN_ERROR_POINTS),
        ):
            figures.append(
                Figure(
                    f"saving error, {label}: {error:.1f} points (target <= {limit:g})",
                    error <= limit,
                )
            )
    if seconds := [found for r in results for found in r.second_found]:
        figures.append(Figure(f"second fault found, kind and function: {_count(seconds)}"))
    if twins := [alarm for r in results for alarm in r.twin_alarms]:
        figures.append(Figure(f"twins that still get the planted kind: {_count(twins)}"))
    return figures


def describe(result: Result) -> str:
    """One line for a case: what was expected, and what each run said."""
    case = result.case
    if case.fault is None:
        raised = [_finding(f) for run in result.runs for f in healthy_alarms(run)]
        detail = f"healthy, alarms in {_count(result.false_alarms)}  {'; '.join(raised)}"
        return f"{'MISS' if raised else 'ok':4}  {case.name:34}  {detail}".rstrip()

    if not all(result.right_kind + result.right_function + result.right_rank + result.second_found):
        mark = "MISS"
    elif any(error > NINE_IN_TEN_ERROR_POINTS for error in result.errors):
        mark = "off"
    else:
        mark = "ok"
    expected = _cause(case.fault.kind, case.fault.function, case.fault.rank, result.measured_saving)
    got = "; ".join(_finding(top_finding(run)) for run in result.runs)
    line = f"{mark:4}  {case.name:34}  {expected:34}  got {got}"
    if case.second:
        line += f"; second fault in {_count(result.second_found)}"
    if any(result.twin_alarms):
        line += f"; twin flagged in {_count(result.twin_alarms)}"
    return line


def _count(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} of {len(flags)} runs"


def _cause(kind: str, function: str | None, rank: int | str | None, share: float | None) -> str:
    text = kind + (f" {function}" if function else "") + ("" if rank is None else f" rank {rank}")
    return text + ("" if share is None else f" {share:.0%}")


def _finding(finding: Finding) -> str:
    if not finding:
        return "nothing"
    return _cause(finding["kind"], function_of(finding), finding["rank"], finding["saving_share"])
