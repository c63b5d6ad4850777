"""A run's failure, and where its memory goes."""

from collections.abc import Iterator

from rich.text import Text

from stepwatch.analysis.schema.run import RunReport
from stepwatch.render.memory import failure_place, fitting_batch, memory_parts, peak_in_words
from stepwatch.render.terminal.layout import Layout
from stepwatch.system.units import size

_MESSAGE_LINES = 4  # the JSON and the page have the rest


def failure_lines(report: RunReport, layout: Layout) -> Iterator[Text]:
    if not (failure := report.failure):
        return
    message = ": ".join(filter(None, [failure.type, " ".join(failure.message.split())]))
    lines = list(layout.labelled("Failed", message))
    yield from lines[:_MESSAGE_LINES]
    if lines[_MESSAGE_LINES:]:
        yield from layout.labelled("", "...")
    if place := failure_place(report):
        yield from layout.labelled("", place)


def memory_lines(report: RunReport, layout: Layout) -> Iterator[Text]:
    if not (memory := report.memory):
        return
    yield from layout.labelled("Memory", peak_in_words(memory))
    parts = (f"{name} {size(size_bytes)}" for name, size_bytes in memory_parts(memory).items())
    yield from layout.labelled("", ", ".join(parts))
    if batch := fitting_batch(memory):
        yield from layout.labelled("", batch)
