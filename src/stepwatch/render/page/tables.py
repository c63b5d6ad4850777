"""A page's tables, as cells of text with the values that they sort by."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from stepwatch.analysis.naming import in_its_file, located
from stepwatch.analysis.schema.parts import (
    HotFunction,
    HotLine,
    MemorySummary,
    Training,
    WorkerFunction,
    WorkerLine,
)
from stepwatch.analysis.schema.run import RunReport, is_on_device
from stepwatch.analysis.schema.trace import Module, TraceReport, TraceSummary
from stepwatch.analysis.trace.table_rows import costliest, main_operator_key
from stepwatch.analysis.views.trainings import differing_settings, longest
from stepwatch.render.columns import COLUMNS, cell, fitted
from stepwatch.render.memory import fitting_batch, memory_parts, peak_in_words
from stepwatch.render.trainings import settings_in_words, top_finding_of
from stepwatch.system.units import counted, size

_MAX_ROWS = 1000  # in a table, which bounds the page's size
_MAX_NAME = 240  # characters in a cell
_OPERATOR_KEYS = (
    *("calls", "total_s", "self_s", "device_s", "self_device_s"),
    *("self_memory_bytes", "self_device_memory_bytes", "flops", "flops_per_s"),
)
_MODULE_KEYS = (
    *("self_s", "calls", "forward_s", "backward_s", "forward_device_s", "backward_device_s"),
    *("flops", "memory_bytes"),
)
_TRAINING_KEYS = ("loop_s", "steps", "median_s", "p95_s", "samples_per_s", "setup_s", "parameters")
_ON_DEVICE = {"forward_device_s": "Dev. forward", "backward_device_s": "Dev. backward"}
_MAX_WHOLE_NAME = 4 * _MAX_NAME  # characters in its tooltip


class TableRow(NamedTuple):
    """One row of a page's table: its names, and its figures as text and as values."""

    texts: list[str]
    figures: list[tuple[str, float | None]]
    bar: float  # its main figure, as a share of the largest
    whole_name: str = ""
    depth: int = 0


class Table(NamedTuple):
    """One sortable table on the page."""

    title: str
    about: str
    texts: list[str]
    figures: list[str]  # the main one first, since a narrow window may show no other
    rows: list[TableRow]
    left_out: int
    is_tree: bool = False
    is_sorted: bool = True  # by its main figure


def of_run(report: RunReport) -> Iterator[Table]:
    without_waiting = " Times are the host's, less its waiting for the GPU." * is_on_device(report)
    yield from _table(
        "Functions",
        "The innermost function of your own, with the libraries that it calls. From stack samples."
        + without_waiting,
        report.functions,
        {"Function": in_its_file, "Phase": lambda x: x.phase, "Largest call": _call},
        ("total_s", "share", "blocked_share"),
    )
    yield from _table(
        "Lines",
        "The lines of those functions, each with its own time." + without_waiting,
        report.lines,
        {"Line": located, "Phase": lambda x: x.phase, "Largest call": _call},
        ("total_s", "share"),
    )
    is_estimated = bool(report.model and report.model.shares_are_estimates)
    yield from _table(
        "Model",
        "Each module's own time in both passes, as a share of a step. From the census of one step."
        + " The shares are estimates: shapes divide the GPU's measured time." * is_estimated,
        report.model.modules if report.model else [],
        {"Module": lambda x: x.path, "Type": lambda x: x.type},
        ("share",),
    )
    yield from _table(
        "In workers",
        "The functions of the training loader's workers, as shares of their time at work.",
        report.worker_functions,
        {"Function": in_its_file, "Largest call": _call},
        ("share", "blocked_share"),
    )
    yield from _table(
        "Lines in workers",
        "The lines of those functions, each with its own share.",
        report.worker_lines,
        {"Line": located, "Largest call": _call},
        ("share",),
    )
    main = "host_s" if is_on_device(report) else "self_s" if report.stage else "total_s"
    yield from _table(
        "Spans",
        "Summed over threads and processes. Self time leaves out the spans inside."
        + " Host is that, less its waiting for the GPU, which the others hold."
        * is_on_device(report),
        report.spans,
        {"Span": lambda x: x.name},
        (main, "calls", "total_s", "self_s", "median_s", "p95_s", "max_s"),
    )
    kept = report.windows.kept
    steps = counted(sum(each.steps for each in kept), "step")
    yield from _of_operators(report, f"Summed over {counted(len(kept), 'window')}, with {steps}. ")
    if report.memory:
        yield _of_memory(report.memory)


def of_trainings(trainings: list[Training]) -> Table | None:
    """In the order in which they ran. A single training is the run itself, and gets no table."""
    if len(trainings) < 2:
        return None
    numbers, differing = longest(trainings, _MAX_ROWS), differing_settings(trainings)
    shown = [trainings[at] for at in numbers]
    number_of = dict(zip(map(id, shown), numbers, strict=True))

    def name(each: Training) -> str:
        return f"{number_of[id(each)]}: {settings_in_words(each, differing)}".removesuffix(": ")

    texts: dict[str, Callable[[Any], str]] = {"Training": name}
    if any(each.findings for each in shown):
        texts["Top finding"] = lambda each: top_finding_of(each) or "-"
    about = "Each with the settings that differ among them, and the set-up since the one before."
    (table,) = _table("Trainings", about, shown, texts, _TRAINING_KEYS, sorts=False)
    return table._replace(left_out=len(trainings) - len(shown))


def _call(each: HotFunction | HotLine | WorkerFunction | WorkerLine) -> str:
    if not each.call:
        return "-"
    return f"{each.call}{f' > {each.inner_call}' * bool(each.inner_call)} ({each.call_share:.0%})"


def of_traces(report: TraceReport, total: TraceSummary) -> Iterator[Table]:
    yield from _of_operators(total, "")
    keys = "total_s", "calls", "size_bytes", "bytes_per_s"
    yield from _table("Copies", "", total.copies, {"Copy": lambda x: x.name}, keys)
    yield from _table(
        "Collectives",
        "Matched across ranks. Times are of one rank, on average.",
        report.collectives,
        {"Collective": lambda x: x.name, "Group": lambda x: x.group or "-"},
        ("waiting_s", "calls", "size_bytes", "transfer_s"),
    )
    yield from _table(
        "Waiting by rank",
        "In the collectives that were matched.",
        report.rank_waits,
        {"Rank": lambda x: str(x.rank)},
        ("delay_s", "times_last", "waiting_s", "transfer_s"),
    )


def _of_operators(source: RunReport | TraceSummary, about: str) -> Iterator[Table]:

    names: dict[str, Callable[[Any], str]] = {"Operator": lambda x: x.name}
    if any(each.group for each in source.operators):
        names["Group"] = lambda x: x.group or "-"
    yield from _table(
        "Operators",
        f"{about}Self time leaves out the operators that each calls.",
        source.operators,
        names,
        (main_operator_key(source.operators), *_OPERATOR_KEYS),
    )
    yield from _table(
        "Kernels",
        f"{about}Names are shortened; the pointer and the exports show them in full.",
        source.kernels,
        {"Kernel": lambda x: x.short_name, "Launched by": lambda x: x.operator or "-"},
        ("total_s", "calls"),
    )
    yield from _table(
        "Roofline",
        f"{about}The roof is the rate that the card's data sheet allows at these FLOPs a byte.",
        source.roofline,
        {
            "Operator": lambda x: x.name,
            "Shapes": lambda x: x.shapes,
            "Type": lambda x: x.dtype,
            "Bound by": lambda x: x.bound or "-",
        },
        ("device_s", "calls", "flops_per_byte", "flops_per_s", "roof_share"),
    )
    yield from _modules(source.modules, f"{about}All but self time include the modules inside.")


def _modules(modules: list[Module], about: str) -> Iterator[Table]:
    tree = costliest(modules, _MAX_ROWS)
    shown = [each for each, _ in tree]

    def name(each: Module) -> str:
        own = each.path.removeprefix(f"{each.parent}.") if each.parent else each.path
        return ".".join(each.path.split(".")[-2:]) if own.isdecimal() else own

    for table in _table("Modules", about, shown, {"Module": name}, _MODULE_KEYS, sorts=False):
        rows = [
            row._replace(depth=depth, whole_name=fitted(each.path, _MAX_WHOLE_NAME))
            for row, (each, depth) in zip(table.rows, tree, strict=True)
        ]
        yield table._replace(rows=rows, left_out=len(modules) - len(shown), is_tree=True)


def _table(
    title: str,
    about: str,
    items: Sequence[Any],
    texts: dict[str, Callable[[Any], str]],
    keys: Sequence[str],
    sorts: bool = True,
) -> Iterator[Table]:
    """One table, or none without items. It is sorted by the first key's figure.

    Other columns are left out if they have no figures.
    """
    if not items:
        return
    main = keys[0]
    shown = sorted(items, key=lambda x: -(getattr(x, main) or 0))[:_MAX_ROWS] if sorts else items
    keys = [main, *(x for x in keys if x != main and any(getattr(each, x) for each in shown))]
    largest = max(getattr(each, main) or 0 for each in shown) or 1
    rows = [
        TableRow(
            [fitted(text(each), _MAX_NAME) for text in texts.values()],
            [(cell(each, key), getattr(each, key)) for key in keys],
            (getattr(each, main) or 0) / largest,
            fitted(each.name, _MAX_WHOLE_NAME) if hasattr(each, "short_name") else "",
        )
        for each in shown
    ]
    titles = [_ON_DEVICE.get(key, COLUMNS[key][0]) for key in keys]
    yield Table(title, about, list(texts), titles, rows, len(items) - len(shown), False, sorts)


def _of_memory(memory: MemorySummary) -> Table:
    parts = sorted(memory_parts(memory).items(), key=lambda each: -each[1])
    rows = [TableRow([name], [(size(x), x)], x / parts[0][1]) for name, x in parts]
    said = filter(None, [peak_in_words(memory), fitting_batch(memory)])
    about = " ".join(f"{each[0].upper()}{each[1:]}." for each in said)
    about += " Gradients and activations are not at their largest together."
    return Table("Memory", about, ["Part"], ["Size"], rows, 0)
