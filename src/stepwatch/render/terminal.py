"""A run's report in 80 columns. Colour adds emphasis and carries no meaning."""

import io
import os
import shlex
from collections.abc import Iterator
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from stepwatch._units import count, counted, duration, figure, size
from stepwatch.analysis.report import Finding, HotFunction, Phase, RunReport, WorkerFunction
from stepwatch.render.text import fitted, padded, plain

WIDTH = 80

_LARGEST_SPANS = 10
_FINDINGS_SHOWN = _HOTTEST = 3
_HOT_SHARE = 0.02
_LABEL_WIDTH = 11
_TITLES = {
    "input": "Slow input",
    "loader_startup": "Starting loader workers",
    "checkpoint": "Checkpoints",
    "validation": "Validation",
    "gc": "Garbage collection",
    "recompile": "Recompiling",
    "host_code": "Python code outside the model",
    "optimizer": "The optimizer",
    "spikes": "A few slow steps",
    "slowdown": "Steps are getting slower",
    "memory_growth": "Memory keeps growing",
    "oversubscription": "More threads than cores",
    "device_idle": "An idle device",
    "device_sync": "Waiting for the device",
}
_STATUS_STYLES = {"complete": "green", "running": "cyan", "interrupted": "yellow"}


def as_text(report: RunReport, for_stream: TextIO | None = None) -> str:
    """In the stream's encoding, and in colour if that is a terminal. Nothing is written to it."""
    encoding = getattr(for_stream, "encoding", None) or "utf-8"
    page = io.StringIO()
    console = Console(
        file=page,
        width=WIDTH,
        highlight=False,
        force_jupyter=False,
        force_terminal=bool(for_stream and for_stream.isatty()),
    )
    block = "█" if encoding.lower().startswith("utf") else "#"
    for line in _Page(report, console, encoding, block).lines():
        line.rstrip()
        console.print(line, no_wrap=True, overflow="ignore", crop=False)
    return page.getvalue().removesuffix("\n")


class _Page:
    def __init__(self, report: RunReport, console: Console, encoding: str, block: str) -> None:
        self._report, self._console, self._encoding, self._block = report, console, encoding, block

    def lines(self) -> Iterator[Text]:
        yield from self._heading()
        for section in (
            self._verdict,
            self._steps,
            self._phases,
            self._functions,
            self._spans,
            self._resources,
            self._notes,
        ):
            if lines := list(section()):
                yield Text()
                yield from lines
        yield Text()
        for saved in self._report.function_profiles[:_LARGEST_SPANS]:
            yield from self._labelled("Profile", f"{saved.span}: {os.path.basename(saved.path)}")
        yield from self._labelled("Run folder", _short_path(self._report.run.path))

    def _safe(self, text: str) -> str:
        return plain(text).encode(self._encoding, "backslashreplace").decode(self._encoding)

    def _wrapped(self, prefix: Text, text: str) -> Iterator[Text]:
        indent = Text(" " * len(prefix))
        for line in Text(self._safe(text)).wrap(self._console, WIDTH - len(prefix)):
            yield prefix + line
            prefix = indent

    def _labelled(self, label: str, text: str) -> Iterator[Text]:
        return self._wrapped(Text.assemble((label.ljust(_LABEL_WIDTH), "bold"), " "), text)

    def _heading(self) -> Iterator[Text]:
        report = self._report
        status: str = report.status
        if status == "failed" and report.run.exit_code:
            status += f" (exit {report.run.exit_code})"
        if report.ranks > 1:
            status += f", {report.ranks:,} ranks"
        program, *arguments = report.run.command or [""]
        command = " ".join([os.path.basename(program), *map(_quoted, arguments)])
        room = WIDTH - _LABEL_WIDTH - 3 - len(status)
        yield Text.assemble(
            ("stepwatch".ljust(_LABEL_WIDTH + 1), "bold"),
            padded(self._safe(command), room) + "  ",
            (status, _STATUS_STYLES.get(report.status, "red")),
        )

    def _verdict(self) -> Iterator[Text]:
        findings = self._report.findings
        yield from self._labelled("Verdict", self._report.verdict)
        for number, finding in enumerate(findings[:_FINDINGS_SHOWN], 1):
            yield Text()
            for line in self._wrapped(Text(f"{number}. "), _title(finding)):
                line.stylize("bold")
                yield line
            yield from self._wrapped(Text("   "), finding.evidence)
            gain = finding.advice_saving_share
            outcome = f" That would save about {gain:.0%}." if gain else ""
            yield from self._wrapped(
                Text.assemble("   ", ("Try: ", "bold")), finding.advice + outcome
            )
        if len(findings) > _FINDINGS_SHOWN:
            yield Text(f"... and {len(findings) - _FINDINGS_SHOWN} more, which --json lists")

    def _functions(self) -> Iterator[Text]:
        report = self._report
        groups = {
            name: [x for x in report.functions if x.phase == name and x.share >= _HOT_SHARE]
            for name in report.phases
        }
        if any(groups.values()):
            yield Text(
                f"{'Phase':<11}{'Hottest functions, from stack samples':<61}{'Share':>8}", "bold"
            )
        for name, functions in groups.items():
            for index, each in enumerate(functions[:_HOTTEST]):
                yield self._function_row("" if index else name, each, each.share)
        in_workers = [x for x in report.worker_functions if x.share >= _HOT_SHARE][:_HOTTEST]
        if in_workers:
            yield Text(f"{'Workers':<11}{'':<55}{'Of their work':>14}", "bold")
        for function in in_workers:
            yield self._function_row("", function, function.share)

    def _function_row(self, label: str, place: HotFunction | WorkerFunction, share: float) -> Text:
        file = fitted(self._safe(f"{os.path.basename(place.file)}:{place.line}"), 30)
        name = fitted(self._safe(place.function), 58 - cell_len(file))
        return Text(f"{label:<11}{padded(f'{name} ({file})', 61)}{share:>8.0%}")

    def _steps(self) -> Iterator[Text]:
        report, steps = self._report, self._report.steps
        if steps.count:
            parts = [counted(steps.count, "step"), counted(steps.updates, "update")]
            if steps.validation_batches:
                parts.append(counted(steps.validation_batches, "validation batch", "es"))
            per_rank = " per rank" if report.ranks > 1 else ""
            yield from self._labelled("Steps", ", ".join(parts) + per_rank)
        if steps.median_s is not None and steps.p95_s is not None:
            typical = f"median {duration(steps.median_s)}, p95 {duration(steps.p95_s)}"
            if steps.samples_per_s:
                typical += f"; {figure(steps.samples_per_s)} samples/s"
            yield from self._labelled("Step time", typical)
        if steps.warmup_count:
            warmup = f"{counted(steps.warmup_count, 'step')} in {duration(steps.warmup_s)}"
            yield from self._labelled("Warm-up", f"{warmup}, left out of step time")
        if report.loop_s:
            times = f"{duration(report.loop_s)}, after {duration(report.startup_s)} of start-up"
            yield from self._labelled("Loop", times)

    def _phases(self) -> Iterator[Text]:
        phases = {name: x for name, x in self._report.phases.items() if x.total_s or x.device_s}
        if not phases:
            return
        on_device = any(phase.device_s is not None for phase in phases.values())
        bar_width = 28 if on_device else 50
        heading = f"{'Phase':<11}{'Host' if on_device else 'Time':>9}{'Share':>8}"
        if on_device:
            heading += f"{'':<{bar_width + 2}}{'Device':>11}{'Min. idle':>11}"
        yield Text(heading, "bold")
        for name, phase in phases.items():
            share = f"{phase.share:.1%}" if phase.share >= 0.0005 else "<0.1%"
            bar = self._block * round(phase.share * bar_width)
            yield Text.assemble(
                f"{name:<11}{duration(phase.total_s):>9}{share:>8}  ",
                (bar.ljust(bar_width), "cyan"),
                _device_columns(phase) if on_device else "",
            )

    def _spans(self) -> Iterator[Text]:
        spans = self._report.spans
        if not spans:
            return
        shown = spans[:_LARGEST_SPANS]
        calls_width = max(7, *(len(count(span.calls)) + 2 for span in shown))
        name_width = WIDTH - calls_width - 4 * 10
        columns = "".join(f"{title:>10}" for title in ("Total", "Self", "Median", "Max"))
        yield Text(f"{'Span':<{name_width}}{'Calls':>{calls_width}}{columns}", "bold")
        for span in shown:
            times = (span.total_s, span.self_s, span.median_s, span.max_s)
            yield Text(
                padded(self._safe(span.name), name_width)
                + f"{count(span.calls):>{calls_width}}"
                + "".join(f"{duration(time):>10}" for time in times)
            )
        if len(spans) > len(shown):
            yield Text(f"... and {len(spans) - len(shown):,} more, which --json lists")

    def _resources(self) -> Iterator[Text]:
        used = self._report.resources
        if not used:
            return
        process = _usage(used.cpu_cores, used.memory_bytes)
        if used.read_bytes:
            process += f"; {size(used.read_bytes)} read from disk"
        yield from self._labelled("Process", process)
        if used.workers:
            workers = _usage(used.worker_cpu_cores, used.worker_memory_bytes)
            yield from self._labelled("Workers", f"{used.workers}, together {workers}")
        if used.device_memory_bytes is not None:
            parts = [f"peak memory {size(used.device_memory_bytes)}"]
            if used.device_utilization is not None:
                parts.insert(0, f"{used.device_utilization:.0%} utilisation")
            if used.allocator_retries:
                parts.append(f"allocator retries {used.allocator_retries:,}")
            yield from self._labelled("Device", ", ".join(parts))

    def _notes(self) -> Iterator[Text]:
        if self._report.notes:
            yield Text("Notes", "bold")
        for note in self._report.notes:
            yield from self._wrapped(Text("- "), note)


def _title(finding: Finding) -> str:
    title = _TITLES.get(finding.kind, finding.kind)
    if finding.rank is not None:
        title += f" on rank {finding.rank}"
    if finding.saving_share is not None:
        title += f": {finding.saving_share:.0%} of the loop"
    return title


def _quoted(argument: str) -> str:
    return shlex.quote(argument) if " " in argument or not argument else argument


def _usage(cores: float | None, memory_bytes: int) -> str:
    memory = f"peak memory {size(memory_bytes)}"
    return memory if cores is None else f"{cores:.1f} CPU cores, {memory}"


def _device_columns(phase: Phase) -> str:
    device = "-" if phase.device_s is None else duration(phase.device_s)
    idle = duration(phase.device_idle_s) if phase.device_idle_s else "-"
    return f"{device:>11}{idle:>11}"


def _short_path(path: str) -> str:
    try:
        return min(path, os.path.relpath(path), key=len)
    except (OSError, ValueError):
        return path
