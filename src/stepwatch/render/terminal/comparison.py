"""A comparison for the terminal, and as Markdown."""

import re
from collections.abc import Iterator
from typing import TextIO

from rich.text import Text

from stepwatch.analysis.schema.comparison import (
    Change,
    Comparison,
    FigureChange,
    Side,
    StepChange,
    TrainingChange,
)
from stepwatch.analysis.views.trainings import most_changed
from stepwatch.render.columns import fitted
from stepwatch.render.terminal.layout import Layout, page
from stepwatch.system.text import plain
from stepwatch.system.units import counted, duration, figure

_TITLES = {
    "device_phases": "Phase on the device, {}",
    "phases": "Phase, {}",
    "functions": "Function, {}",
    "worker_functions": "Function in workers, a batch",
    "operators": "Operator's self time, {}",
    "kernels": "Kernel, {}",
}
_FOR_EACH = {
    "step": "a step",
    "environment step": "per environment step",
    "generated token": "per generated token",
    "run": "in all",
}
_FIGURES = {
    "environment_steps_per_s": "Environment steps/s",
    "generated_tokens_per_s": "Tokens/s while generating",
    "p50_s": "Latency, p50",
    "p95_s": "Latency, p95",
    "p99_s": "Latency, p99",
    "setup_s": "Set-up before a training",
    "loop_s": "Loop, with the set-up",
}
_WORTH_A_ROW = 0.005  # of the table's time
_MAX_NAME = 120  # characters of a name in Markdown, so that a generated one can't bloat a comment

# Titles, rows, how many are left out, and whether the rows' names are the user's.
_Table = tuple[list[str], list[list[str]], int, bool]


def as_text(comparison: Comparison, for_stream: TextIO | None, rows: int) -> str:
    def sides(layout: Layout) -> Iterator[Text]:
        for label, side in (("Before", comparison.before), ("After", comparison.after)):
            yield from layout.labelled(label, f"{side.path}: {_extent(side)}")

    def verdict(layout: Layout) -> Iterator[Text]:
        yield from layout.labelled("Verdict", comparison.verdict)
        if comparison.gate:
            yield from layout.labelled("Gate", _gate(comparison))

    def table(layout: Layout, titles: list[str], cells: list[list[str]], more: int) -> list[Text]:
        return [*layout.table(titles, cells), *layout.more(more, "--rows")]

    def settings(layout: Layout) -> Iterator[Text]:
        if comparison.settings:
            yield Text("Settings that differ", "bold")
        for each in comparison.settings:
            text = f"{each.name}: {each.before or '(none)'} -> {each.after or '(none)'}"
            yield from layout.wrapped(Text("- "), text)

    return page(
        lambda layout: [
            sides(layout),
            verdict(layout),
            *(table(layout, *each[:3]) for each in _tables(comparison, rows)),
            settings(layout),
            layout.notes(comparison.notes),
        ],
        for_stream,
    )


def as_markdown(comparison: Comparison, rows: int) -> str:
    parts = [f"**{_prose(comparison.verdict)}**"]
    parts += [f"Gate: {_gate(comparison)}"] if comparison.gate else []
    parts.append(
        f"From {_code(comparison.before.path)} ({_extent(comparison.before)}) to "
        f"{_code(comparison.after.path)} ({_extent(comparison.after)})."
    )
    for titles, cells, more, is_code in _tables(comparison, rows):
        named = [[_code(name, in_table=True) if is_code else name, *rest] for name, *rest in cells]
        parts.append(_grid(titles, named, "--:") + f"\n\nAnd {more:,} more." * bool(more))
    if comparison.settings:
        differing = [
            [_code(text, in_table=True) if text else "" for text in (x.name, x.before, x.after)]
            for x in comparison.settings
        ]
        parts.append(_grid(["Setting", "Before", "After"], differing, "---"))
    parts += ["\n".join(f"- {_prose(note)}" for note in comparison.notes)] * bool(comparison.notes)
    return "\n\n".join(parts)


def _extent(side: Side) -> str:
    text = counted(side.steps, "step") + f" of {side.ranks:,} ranks" * (side.ranks > 1)
    return text + f" in {side.trainings:,} trainings" * (side.trainings > 1)


def _gate(comparison: Comparison) -> str:
    assert comparison.gate
    limit = f"{comparison.gate.threshold_share * 100:g}%"
    changes = [each.change_share for each in (comparison.step, comparison.quiet_step) if each]
    if comparison.gate.failed and max(changes) > comparison.gate.threshold_share:
        return f"FAILED. The slowdown is beyond both {limit} and the noise."
    if comparison.gate.failed:
        return f"FAILED. One phase grew by more than {limit} of a step, which faster ones hide."
    if comparison.step.change_share > comparison.gate.threshold_share:
        return f"Passed. The mean is beyond {limit}, but a busy machine could explain that."
    return f"Passed. No slowdown is beyond both {limit} and the noise."


def _tables(comparison: Comparison, limit: int) -> Iterator[_Table]:
    steps = {"mean": comparison.step, "at the quiet pace": comparison.quiet_step}
    rows = [[name, *_of_step(change)] for name, change in steps.items() if change]
    yield (
        [f"Time per {comparison.unit}", "Before", "After", "Change", "95% interval"],
        rows,
        0,
        False,
    )
    if comparison.figures:
        rows = list(map(_of_figure, comparison.figures))
        yield ["Figure", "Before", "After", "Change"], rows, 0, False
    if trainings := most_changed(comparison.trainings, limit):
        rows = [[_name_of(each), *_of_step(each.step)] for each in trainings]
        titles = ["Training, a step", "Before", "After", "Change", "95% interval"]
        yield titles, rows, len(comparison.trainings) - len(rows), False
    for key, title in _TITLES.items():
        changes: list[Change] = getattr(comparison, key)
        if key == "phases" and comparison.device_phases:
            title = "Phase on the host, {}"
        least_s = _WORTH_A_ROW * sum(max(each.before_s, each.after_s) for each in changes)
        notable = [each for each in changes if abs(each.change_s) > least_s]
        if shown := notable[:limit]:
            titles = [title.format(_FOR_EACH[comparison.unit]), "Before", "After", "Change"]
            yield titles, list(map(_of_change, shown)), len(notable) - len(shown), True


def _of_step(change: StepChange) -> list[str]:
    low, high = change.low_share, change.high_share
    within = "unknown" if low is None or high is None else f"{low:+.1%} to {high:+.1%}"
    times = map(duration, (change.before_s, change.after_s))
    return [*times, f"{change.change_share:+.1%}", within]


def _of_figure(change: FigureChange) -> list[str]:
    written = figure if change.name.endswith("_per_s") else duration
    name = _FIGURES[change.name] + ", estimated" * change.is_estimate
    return [name, written(change.before), written(change.after), f"{change.change_share:+.1%}"]


def _name_of(change: TrainingChange) -> str:
    return f"{change.training}" + " (settings differ)" * bool(change.settings)


def _of_change(change: Change) -> list[str]:
    name = f"{change.name} ({change.file})" if change.file else change.name
    signed = "+-"[change.change_s < 0] + duration(abs(change.change_s))
    return [name, duration(change.before_s), duration(change.after_s), signed]


def _grid(titles: list[str], rows: list[list[str]], alignment: str) -> str:
    lines = [titles, ["---", *[alignment] * (len(titles) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _code(text: str, in_table: bool = False) -> str:
    """Text as Markdown code, in which nothing is markup, a link or a mention."""
    text = fitted(plain(text), _MAX_NAME).strip() or "''"
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * ("`" in text)
    text = text.replace("|", "\\|") if in_table else text
    return f"{fence}{padding}{text}{padding}{fence}"


def _prose(text: str) -> str:
    """A sentence as Markdown. It may hold users' names, so any unusual word becomes code."""
    is_plain = re.compile(r"\(?(?:[A-Za-z][A-Za-z'-]*|\d[\d.,]*%?)[.,:)]{0,2}").fullmatch
    words = [word if is_plain(word) else _in_code(word) for word in plain(text).split()]
    return " ".join(words)


def _in_code(word: str) -> str:
    name = word.rstrip(".,") or word
    return _code(name) + word[len(name) :]
