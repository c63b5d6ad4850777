"""The screen of `stepwatch top`, in as many lines as the terminal has."""

from collections.abc import Iterator

from msgspec.structs import replace
from rich.text import Text

from stepwatch.analysis.findings.input import KIND as INPUT
from stepwatch.analysis.naming import in_its_file
from stepwatch.analysis.reports.live import LiveReport
from stepwatch.analysis.schema.run import RunReport
from stepwatch.render.columns import fitted
from stepwatch.render.phases import table_of
from stepwatch.render.terminal.hottest import row_of
from stepwatch.render.terminal.layout import LABEL_WIDTH, WIDTH, Layout, spaced
from stepwatch.render.terminal.memory import failure_lines
from stepwatch.render.terminal.run import heading, labels_of, rank_table, typical_times
from stepwatch.render.terminal.tables import bound, evidence_and_advice, phase_lines
from stepwatch.render.trainings import settings_in_words
from stepwatch.render.wording import (
    environment_extent,
    environment_rate,
    generation_extent,
    generation_rate,
    title_of,
)
from stepwatch.system.units import counted, duration, figure

_MOST_ROWS = 8  # in a section, from which they are cut until the screen fits
_WORTH_A_ROW = 0.01  # of the loop, under which a share rounds to next to nothing
_CALL_WIDTH = 22  # columns for a line's main call, which leave room for its place
_LEVELS, _ASCII_LEVELS = "▁▂▃▄▅▆▇█", "_.-=+*%#"
_MAX_FINDINGS = 3  # as in the report
_SILENT_S = 5  # with no new step, which is longer than a run takes to write its latest ones
_SILENT_STEPS = 5  # times the p95 step, which a slow step does not explain
_SLOW_PACE = 0.1  # steps a second, under which two decimals would show too few digits
_TOP_OF_BARS = 2  # times the p95 step, so that usual steps reach about half the height
_WORKER_LINES = 2  # that are shown while the loop waits for input


def top_lines(
    live: LiveReport, layout: Layout, height: int | None, silent_s: float = 0
) -> list[Text]:
    """The screen's lines. `silent_s` is for how long no step has been added."""
    head = [
        *heading(live.report, layout),
        *failure_lines(live.report, layout),
        *bound(live.report, layout),
        *_pace(live, layout, silent_s),
        *_rollouts(live.report, layout),
        *_training(live, layout),
    ]
    for rows in range(_MOST_ROWS, 0, -1):
        slowest = live.slowest_ranks[: max(2, rows - 2)]
        sections = [
            head,
            list(_findings(live, layout, rows)),
            list(_phases(live, layout, rows)),
            list(_lines(live, layout, rows)),
            list(rank_table("Slowest ranks, a step", slowest, layout)),
        ]
        if len(lines := spaced(sections)) <= (height or len(lines)):
            return lines
    return [line for section in sections for line in section][:height]


def _pace(live: LiveReport, layout: Layout, silent_s: float) -> Iterator[Text]:
    report, steps = live.report, live.report.steps
    if not (live.steps_per_s and steps.count):
        yield from layout.labelled("Steps", "None so far.")
        return
    counting, timing = labels_of(report)
    pace = figure(live.steps_per_s) if live.steps_per_s >= _SLOW_PACE else f"{live.steps_per_s:.2g}"
    text = (
        f"{live.steps:,} so far. In the last {duration(report.loop_s)}: {pace} {counting.lower()}/s"
    )
    tokens_per_s = None if report.generation and not steps.updates else steps.tokens_per_s  # below
    for rate, unit in ((steps.samples_per_s, "samples"), (tokens_per_s, "tokens")):
        text += f", {figure(rate)} {unit}/s" if rate else ""
    yield from layout.labelled(counting, text)
    if (text := typical_times(report)) and steps.p95_s is not None:
        if report.status == "running" and silent_s > max(_SILENT_S, _SILENT_STEPS * steps.p95_s):
            text += f". No new {counting.lower().removesuffix('s')} for {duration(silent_s)}"
        yield from layout.labelled(timing, text)
        levels = _LEVELS if layout.block in _LEVELS else _ASCII_LEVELS
        top_s = _TOP_OF_BARS * steps.p95_s
        bars = (levels[min(len(levels) - 1, int(x / top_s * len(levels)))] for x in live.step_s)
        yield from layout.labelled("", "".join(bars) if top_s else "")


def _rollouts(report: RunReport, layout: Layout) -> Iterator[Text]:
    if (environment := report.environment) and (rate := environment_rate(environment)):
        parts = environment_extent(environment)[
            bool(environment.steps) :
        ]  # not the stretch's count
        yield from layout.labelled("Environment", ", ".join([f"{rate} steps/s", *parts]))
    if (generation := report.generation) and (rate := generation_rate(generation)):
        parts = generation_extent(replace(generation, calls=None))
        text = ", ".join([f"{rate} tokens/s while generating", *parts])
        yield from layout.labelled("Generation", text)


def _training(live: LiveReport, layout: Layout) -> Iterator[Text]:
    """The latest one, once there has been another."""
    if not (live.training and live.report.trainings):
        return
    latest = live.report.trainings[-1]
    state = "is in progress" if live.report.status == "running" else "was the last"
    parts = [f"median {duration(latest.median_s)}"] if latest.median_s else []
    parts += [counted(latest.parameters, "parameter")] if latest.parameters else []
    yield from layout.labelled(
        "Training", f"Number {live.training:,} {state}" + ": " * bool(parts) + ", ".join(parts)
    )
    text = layout.safe(settings_in_words(latest, latest.settings))
    yield from layout.labelled("", fitted(text, WIDTH - LABEL_WIDTH - 1)) if text else ()


def _findings(live: LiveReport, layout: Layout, rows: int) -> Iterator[Text]:
    findings = live.report.findings
    if not findings:
        yield from layout.labelled("Verdict", live.report.verdict)
    for number, finding in enumerate(findings[: min(_MAX_FINDINGS, rows)], 1):
        place = f", in {in_its_file(finding.where)}" if finding.where else ""
        yield Text(fitted(layout.safe(f"{number}. {title_of(finding)}{place}"), WIDTH), "bold")
        if rows > 2 * number + 1:
            yield from evidence_and_advice(finding, layout)


def _phases(live: LiveReport, layout: Layout, rows: int) -> Iterator[Text]:
    table = table_of(live.report.phases)
    largest = [row for row in table.rows if row.share >= _WORTH_A_ROW][: rows + 2]
    return phase_lines(table._replace(rows=largest), layout)


def _lines(live: LiveReport, layout: Layout, rows: int) -> Iterator[Text]:
    report = live.report
    hot = [(row_of(x), x.phase) for x in report.lines[:rows] if x.share >= _WORTH_A_ROW]
    waits = any(each.kind == INPUT.name for each in report.findings)
    hot += [(row_of(x), "in workers") for x in report.worker_lines[: _WORKER_LINES * waits]]
    cells = [
        [x.place, fitted(layout.safe("".join(x.calls[-1:])), _CALL_WIDTH), phase, f"{x.share:.0%}"]
        for x, phase in hot
    ]
    return layout.table(["Hottest lines", "Mostly in", "Phase", "Share"], cells, left=3)
