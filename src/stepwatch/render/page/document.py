"""Fills the template, and puts the styles, scripts and data into it."""

import base64
import hashlib
import os
from collections.abc import Iterator
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import msgspec
from markupsafe import Markup

from stepwatch.analysis.schema.parts import WAITING
from stepwatch.analysis.schema.run import RunReport
from stepwatch.analysis.schema.trace import Device, TraceSummary
from stepwatch.analysis.views.view import View
from stepwatch.render.colours import NO_PHASE, PHASE_COLOURS, ink_on
from stepwatch.render.page.tables import Table
from stepwatch.render.phases import PhaseTable
from stepwatch.render.widths import fitted
from stepwatch.render.wording import advice_of, cause_of, device_parts, peak_place
from stepwatch.system.package import __version__
from stepwatch.system.text import plain
from stepwatch.system.units import count, counted, duration, figure, flop_count, percent, size

_SCRIPTS = ("dom", "plot", "flame", "timeline", "steps", "heat", "usage", "tables", "main")
_MAX_TEXT = 400  # in a chart

Figure = tuple[str, str, str]  # title, value and remark


class Part(NamedTuple):
    """A stage of a run, or some traces."""

    title: str
    verdict: str
    findings: list[Any]  # each with its source
    figures: list[Figure]
    phases: PhaseTable
    tables: list[Table]
    device: Device | None
    notes: list[str]
    view: View
    bound: str | None = None


def document(title: str, status: str, parts: list[Part]) -> str:
    own = "\n".join(_read(f"assets/{name}.js") for name in _SCRIPTS)
    licence = _read("vendor/uPlot.LICENSE")
    script = f"/* uPlot\n{licence}*/\n{_read('vendor/uPlot.iife.min.js')}\n(() => {{\n{own}}})();"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: _read(f"templates/{name}")),
        autoescape=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["WAITING"] = WAITING
    environment.filters |= {
        "advice": advice_of,
        "basename": os.path.basename,
        "cause": cause_of,
        "device_parts": device_parts,
        "duration": duration,
        "percent": percent,
    }
    return environment.get_template("page.html").render(
        title=title,
        status=status,
        parts=parts,
        version=__version__,
        style=Markup(_read("vendor/uPlot.min.css") + _colours() + _read("assets/page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=Markup(_as_data([msgspec.structs.replace(x.view, settings={}) for x in parts])),
    )


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _colours() -> str:
    rules = (f".is-{x}{{--c:{colour};--ink:{ink_on(x)}}}" for x, colour in PHASE_COLOURS.items())
    variables = "".join(f"--{name}:{colour};" for name, colour in PHASE_COLOURS.items())
    return f":root{{{variables}--c:{NO_PHASE};--ink:#000}}{''.join(rules)}\n"


def _as_data(views: list[View]) -> str:
    """With no `<`, nothing in it can end its element."""
    built = msgspec.to_builtins(views, builtin_types=[bytes])
    return msgspec.json.encode(_as_plain(built)).decode().replace("<", "\\u003c")


def _as_plain(value: Any) -> Any:
    if isinstance(value, str):
        return fitted(plain(value), _MAX_TEXT)
    if isinstance(value, dict):
        return {key: _as_plain(each) for key, each in value.items()}
    is_of_numbers = isinstance(value, list) and value and isinstance(value[0], int | float)
    if isinstance(value, list | tuple) and not is_of_numbers:
        return list(map(_as_plain, value))
    return value


def run_figures(report: RunReport) -> Iterator[Figure]:
    steps, windows = report.steps, report.windows
    if report.device_busy_share is not None:
        yield "GPU busy", f"{report.device_busy_share:.0%}", "of the loop"
    if steps.median_s is not None and steps.p95_s is not None:
        yield "Median step", duration(steps.median_s), f"p95 {duration(steps.p95_s)}"
    if steps.count:
        updates = counted(steps.updates, "update") * bool(steps.updates)
        yield "Steps" + " a rank" * (report.ranks > 1), count(steps.count), updates
    if report.loop_s:
        yield "Loop", duration(report.loop_s), f"after {duration(report.startup_s)} of start-up"
    for title, rate in (("Samples/s", steps.samples_per_s), ("Tokens/s", steps.tokens_per_s)):
        if rate:
            yield title, figure(rate), "a rank" * (report.ranks > 1)
    if windows.flops_per_s:
        used = "" if windows.utilization is None else f"{windows.utilization:.1%} of the peak"
        yield "FLOP/s", flop_count(windows.flops_per_s), used
    if used_up := report.resources:
        on_device = used_up.device_memory_bytes
        remark = f"{size(on_device)} on the device" if on_device else ""
        yield "Peak memory", size(used_up.memory_bytes), remark


def trace_figures(total: TraceSummary, traces: int) -> Iterator[Figure]:
    if total.median_step_s is not None:
        steps = counted(total.steps / traces, "step") + " a trace" * (traces > 1)
        yield "Median step", duration(total.median_step_s), steps
    title = "Recorded" + f", in {traces:,} traces" * (traces > 1)
    yield title, duration(total.loop_s), counted(total.events, "event")
    if (device := total.device) and device.span_s:
        yield "Device busy", f"{device.busy_s / device.span_s:.0%}", device.name or ""
    if total.flops:
        yield "FLOPs", flop_count(total.flops), ""
    for memory in total.memory[:1]:
        yield "Peak memory", size(memory.peak_bytes), f"on {peak_place(memory)}"
