"""A report as one HTML file, which needs no network."""

import os
from typing import Any

from stepwatch.analysis.schema.run import RunReport, shown_stages
from stepwatch.analysis.schema.trace import TraceReport, TraceSummary
from stepwatch.analysis.views.view import View
from stepwatch.render.page import tables
from stepwatch.render.page.document import Part, document, run_figures, trace_figures
from stepwatch.render.page.source import source_at
from stepwatch.render.phases import table_of
from stepwatch.render.wording import bound_in_words, command_of, status_of, subject_of


def run_page(report: RunReport, views: dict[str, View]) -> str:
    def part(each: RunReport) -> Part:
        return Part(
            title=status_of(each),
            verdict=each.verdict,
            findings=_with_sources(each, each.run.started_at),
            figures=list(run_figures(each)),
            phases=table_of(each.phases),
            tables=list(tables.of_run(each)),
            device=each.device,
            notes=each.notes,
            view=views.get(each.stage or "", View()),
            bound=bound_in_words(each),
        )

    title = command_of(report) or os.path.basename(report.run.path)
    return document(title, report.status, [part(each) for each in shown_stages(report)])


def trace_page(report: TraceReport, total: TraceSummary, view: View | None) -> str:
    """`total` is the sum of the report's traces."""
    summed = ["Phases and tables are sums over all traces."] * (len(report.traces) > 1)
    part = Part(
        title="torch.profiler trace" + "s" * len(summed),
        verdict=report.verdict,
        findings=_with_sources(report, None),
        figures=list(trace_figures(total, len(report.traces))),
        phases=table_of(total.phases),
        tables=list(tables.of_traces(report, total)),
        device=total.device,
        notes=summed + report.notes,
        view=view or View(),
    )
    return document(subject_of(report), "trace", [part])


def _with_sources(report: RunReport | TraceReport, started_at: float | None) -> list[Any]:
    return [(each, each.where and source_at(each.where, started_at)) for each in report.findings]
