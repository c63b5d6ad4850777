"""The terminal report's verdict, and its hottest functions."""

from collections.abc import Iterator

from rich.cells import cell_len
from rich.text import Text

from stepwatch.analysis.naming import place_of
from stepwatch.analysis.report import Finding, HotFunction, WorkerFunction
from stepwatch.analysis.run_report import RunReport
from stepwatch.render.layout import Layout
from stepwatch.render.text import fitted, padded

_SHOWN = 3
_HOT_SHARE = 0.02
_TITLES = {
    "input": "Slow input",
    "loader_startup": "Starting loader workers",
    "checkpoint": "Checkpoints",
    "validation": "Validation",
    "gc": "Garbage collection",
    "recompile": "Recompiling",
    "host_code": "Python code in the loop",
    "optimizer": "The optimizer",
    "spikes": "A few slow steps",
    "slowdown": "Steps are getting slower",
    "memory_growth": "Memory keeps growing",
    "oversubscription": "More threads than cores",
    "device_idle": "An idle device",
    "device_sync": "Waiting for the device",
    "transfer": "Copies to and from the device",
    "communication": "Communication",
    "hang": "A hang",
    "straggler": "A straggler",
}


def verdict(text: str, findings: list[Finding], layout: Layout) -> Iterator[Text]:
    yield from layout.labelled("Verdict", text)
    for number, finding in enumerate(findings[:_SHOWN], 1):
        yield Text()
        yield from layout.wrapped(Text(f"{number}. "), title_of(finding), "bold")
        yield from layout.wrapped(Text("   "), finding.evidence)
        yield from layout.wrapped(Text.assemble("   ", ("Try: ", "bold")), advice_of(finding))
    yield from layout.more(len(findings) - _SHOWN)


def hottest_functions(report: RunReport, layout: Layout) -> Iterator[Text]:
    def row(label: str, each: HotFunction | WorkerFunction) -> Text:
        file = fitted(layout.safe(place_of(each.file, each.line)), 30)
        name = fitted(layout.safe(each.function), 58 - cell_len(file))
        return Text(f"{label:<11}{padded(f'{name} ({file})', 61)}{each.share:>8.0%}")

    hot = [each for each in report.functions if each.share >= _HOT_SHARE]
    if hot:
        yield Text(
            f"{'Phase':<11}{'Hottest functions, from stack samples':<61}{'Share':>8}", "bold"
        )
    for phase in report.phases:
        for index, function in enumerate([x for x in hot if x.phase == phase][:_SHOWN]):
            yield row("" if index else phase, function)
    if in_workers := [x for x in report.worker_functions if x.share >= _HOT_SHARE][:_SHOWN]:
        yield Text(f"{'In loader workers':<60}{'Of their work':>20}", "bold")
        yield from (row("", each) for each in in_workers)


def cause_of(finding: Finding) -> str:
    title = _TITLES.get(finding.kind, finding.kind)
    return title if finding.rank is None else f"{title} on rank {finding.rank}"


def title_of(finding: Finding) -> str:
    share = finding.saving_share
    return cause_of(finding) + ("" if share is None else f": {share:.0%} of the loop")


def advice_of(finding: Finding) -> str:
    gain = finding.advice_saving_share
    return finding.advice + (f" That would save about {gain:.0%}." if gain else "")
