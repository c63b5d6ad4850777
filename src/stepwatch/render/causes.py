"""The terminal report's verdict, and its hottest functions."""

from collections.abc import Iterator

from rich.cells import cell_len
from rich.text import Text

from stepwatch.analysis.naming import place_of
from stepwatch.analysis.report import Finding, HotFunction, WorkerFunction
from stepwatch.analysis.run_report import RunReport, is_on_device
from stepwatch.render.layout import Layout
from stepwatch.render.text import fitted, padded
from stepwatch.render.wording import advice_of, bound_in_words, title_of

_SHOWN = 3
_HOT_SHARE = 0.02


def bound(report: RunReport, layout: Layout) -> Iterator[Text]:
    if text := bound_in_words(report):
        yield from layout.labelled("Bound by", text)


def verdict(text: str, findings: list[Finding], layout: Layout) -> Iterator[Text]:
    yield from layout.labelled("Verdict", text)
    for number, finding in enumerate(findings[:_SHOWN], 1):
        yield Text()
        yield from layout.wrapped(Text(f"{number}. "), title_of(finding), "bold")
        yield from evidence_and_advice(finding, layout)
    yield from layout.more(len(findings) - _SHOWN)


def evidence_and_advice(finding: Finding, layout: Layout) -> Iterator[Text]:
    yield from layout.wrapped(Text("   "), finding.evidence)
    yield from layout.wrapped(Text.assemble("   ", ("Try: ", "bold")), advice_of(finding))


def hottest_functions(report: RunReport, layout: Layout) -> Iterator[Text]:
    def row(label: str, each: HotFunction | WorkerFunction) -> Text:
        file = fitted(layout.safe(place_of(each.file, each.line)), 30)
        name = fitted(layout.safe(each.function), 58 - cell_len(file))
        return Text(f"{label:<11}{padded(f'{name} ({file})', 61)}{each.share:>8.0%}")

    hot = [each for each in report.functions if each.share >= _HOT_SHARE]
    if hot:
        title = f"Hottest functions{' on the host' * is_on_device(report)}, from stack samples"
        yield Text(f"{'Phase':<11}{title:<61}{'Share':>8}", "bold")
    for phase in report.phases:
        for index, function in enumerate([x for x in hot if x.phase == phase][:_SHOWN]):
            yield row("" if index else phase, function)
    if in_workers := [x for x in report.worker_functions if x.share >= _HOT_SHARE][:_SHOWN]:
        yield Text(f"{'In loader workers':<60}{'Of their work':>20}", "bold")
        yield from (row("", each) for each in in_workers)
