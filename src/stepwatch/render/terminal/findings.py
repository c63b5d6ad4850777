"""The terminal report's verdict."""

from collections.abc import Iterator

from rich.text import Text

from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.schema.run import RunReport
from stepwatch.render.terminal.layout import Layout
from stepwatch.render.wording import advice_of, bound_in_words, title_of

_SHOWN = 3  # so that the verdict fits on the first screen. The page and the JSON have all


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
