"""What the findings on one trace share. Times on several devices are averaged."""

from collections.abc import Iterable
from statistics import fmean

import numpy as np

from stepwatch.analysis.savings import WORTH_A_FINDING, saving
from stepwatch.analysis.schema.parts import Finding, Where
from stepwatch.analysis.schema.trace import TraceSummary
from stepwatch.analysis.trace.idle import explain_idle
from stepwatch.analysis.trace.intervals import Intervals
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.store.rows import SYNC
from stepwatch.system.units import duration

_SHORTEST_S = 0.0005
_MOST_UNANSWERED = 0.5  # of launches
_MOMENTS = 2000  # at which the stack is looked up


class TraceCosts:
    def __init__(self, subject: TraceData, summary: TraceSummary) -> None:
        self.subject, self.summary = subject, summary
        host, work, timeline = subject.host, subject.work, subject.timeline
        self.wall_s = subject.window.seconds
        self.floor_s = WORTH_A_FINDING * self.wall_s
        self.idle = [
            explain_idle(host, work, timeline, mask, subject.window)
            for mask in subject.devices.values()
        ]
        self.explained_idle_s = 0.0  # of the time spent waiting for launches
        self.notes: list[str] = []
        held = list(subject.holding_up.values()) if work.is_communication.any() else []
        self.communication_s = fmean(
            (each & subject.window).seconds for each in held or [timeline.phases[SYNC]]
        )
        exposed_s = fmean([each.exposed_communication_s for each in summary.devices] or [0])
        if exposed_s - self.communication_s >= self.floor_s > 0:
            self.notes.append(
                "Much exposed communication runs while the host is still at work on the next "
                "kernel. It counts for no finding, but will cost once the host is faster."
            )
        self.not_judged = self._why_not_judged()

    def _why_not_judged(self) -> str | None:
        work, columns = self.subject.work, self.subject.columns
        if columns.damage.lacks_events or columns.damage.is_gzip_damaged:
            return "events are missing from the file"
        if len(work.unanswered) > _MOST_UNANSWERED * len(work.kernel_launches) or (
            not len(work) and any(x.category == "runtime" for x in self.summary.operators)
        ):
            return "the device's work is not in the figures"
        return "too little was recorded" if self.wall_s < _SHORTEST_S or len(work) == 1 else None

    def on_average_s(self, times_ns: Iterable[int]) -> float:
        return fmean(times_ns) / 1e9

    def per_step(self, seconds: float) -> str:
        return per_step(seconds, self.summary.steps)

    def where_during(self, during: Intervals) -> Where | None:
        if not during:
            return None
        threads = np.full(_MOMENTS, self.subject.timeline.thread, np.int32)
        return self.subject.callers.where(threads, during.spread(_MOMENTS))

    def finding(
        self, kind: str, where: Where | None, saving_s: float, evidence: str, advice: str
    ) -> Finding:
        if where:
            evidence += f" Most of it is under {where.function} ({where.file}:{where.line})."
        return Finding(kind, None, where, saving(saving_s / self.wall_s), None, evidence, advice)


def per_step(seconds: float, steps: float) -> str:
    return f"{duration(seconds / steps)} a step" if steps else duration(seconds)
